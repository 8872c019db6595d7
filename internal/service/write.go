package service

import (
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/guest/wire/content"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

// Write replaces a file's content, all at once.
func (s *Service) Write(ctx context.Context, caller Caller, request WriteRequest) (WriteResult, error) {
	write, errDecode := request.decode()
	return perform(ctx, s, caller, operation[WriteResult]{
		tool: "write", target: request.Target, needs: needs{sandbox: true, oneTrip: true, changesFiles: true, written: request.Path},
		judge: func(c *call) (gate.Action, error) {
			if errDecode != nil {
				return gate.Action{}, errDecode
			}
			action := gate.Action{Subject: request.Path, Verdict: c.loaded.Policy.FileWrite(request.Path)}
			if action.Verdict.Decision == policy.Ask {
				request.Target = Target{}
				action.Digest, action.Detail = digest(request), writeDetail(request, write.Content)
			}
			return action, nil
		},
		run: func(c *allowedCall) (_ WriteResult, err error) {
			write := write // It may run twice.
			write.Path = c.layout.file(request.Path)
			if write.Content, err = c.unmaskWrite(ctx, write); err != nil {
				return WriteResult{}, err
			}
			written, err := callAndScan(ctx, c, wire.Write, write)
			if errs.ClassOf(err) == errs.Denied && !c.conn.Unisolated && c.layout.isBeside(request.Path) {
				c.note(besideHint(c.layout.root))
			}
			if err != nil {
				return WriteResult{}, err
			}
			if written.KeptCRLF {
				c.note("The file keeps its CRLF line ends. To change them, use a command.")
			}
			result := WriteResult{Operation: Modified, Checkpoint: c.recordFile(ctx, request.Path, written.Path)}
			if written.Created {
				result.Operation = Added
			}
			return result, nil
		},
	})
}

func (r WriteRequest) decode() (wire.WriteRequest, error) {
	write := wire.WriteRequest{Content: []byte(r.Content), Text: r.Encoding != EncodingBase64, Charset: r.Charset}
	_, errCharset := content.LookupCharset(r.Charset)
	if err := cmp.Or(checkPath("path", r.Path), errCharset); err != nil {
		return write, err
	}
	if r.Mode != "" {
		bits, err := strconv.ParseUint(strings.TrimPrefix(r.Mode, "0o"), 8, 12)
		if err != nil {
			return write, errs.InvalidArgument.Errorf(`mode must be in octal, such as "0755", and is %q`, text.Shorten(r.Mode, maxQuoted))
		}
		write.Mode = new(fileMode(uint32(bits)))
	}
	if r.Encoding == EncodingBase64 {
		var err error
		if write.Content, err = base64.RawStdEncoding.DecodeString(strings.TrimRight(r.Content, "=\r\n")); err != nil {
			return write, errs.InvalidArgument.Errorf("content is not base64, as encoding says: %w", err)
		}
	}
	return write, checkEncoding(r.Encoding)
}

func writeDetail(request WriteRequest, content []byte) string {
	heading := "New content (" + text.Size(int64(len(content)))
	if request.Mode != "" {
		heading += ", mode " + request.Mode
	}
	if request.Charset != "" {
		heading += ", charset " + request.Charset
	}
	return heading + "):\n" + string(content)
}

// Edit replaces text in a file, and leaves every other byte alone.
func (s *Service) Edit(ctx context.Context, caller Caller, request EditRequest) (EditResult, error) {
	edits, errDecode := request.decode()
	return perform(ctx, s, caller, operation[EditResult]{
		tool: "edit", target: request.Target, needs: needs{sandbox: true, oneTrip: true, changesFiles: true, written: request.Path},
		judge: func(c *call) (gate.Action, error) {
			if errDecode != nil {
				return gate.Action{}, errDecode
			}
			action := gate.Action{Subject: request.Path, Verdict: c.loaded.Policy.FileWrite(request.Path)}
			if action.Verdict.Decision == policy.Ask {
				request.Target = Target{}
				action.Digest, action.Detail = digest(request), editDetail(edits)
			}
			return action, nil
		},
		run: func(c *allowedCall) (EditResult, error) {
			edited, err := c.edit(ctx, wire.EditRequest{Path: c.layout.file(request.Path), Charset: request.Charset, Edits: edits})
			if err != nil {
				return EditResult{}, err
			}
			if !slices.ContainsFunc(edits, func(r wire.Replacement) bool { return r.Old != r.New }) {
				c.note("new_text is the same as old_text, so nothing changed.")
			}
			return EditResult{Replacements: edited.Replacements, Line: edited.Line, Checkpoint: c.recordFile(ctx, request.Path, edited.Path)}, nil
		},
	})
}

func (r EditRequest) decode() (edits []wire.Replacement, _ error) {
	given := r.Edits
	if len(given) == 0 {
		given = []Replacement{r.Replacement}
	} else if r.OldText != "" || r.NewText != nil && *r.NewText != "" || r.ReplaceAll {
		return nil, errs.InvalidArgument.Errorf("with edits, put old_text, new_text and replace_all inside each of them, and not beside")
	}
	for i, edit := range given {
		subject := "edit"
		if len(r.Edits) > 0 {
			subject = fmt.Sprintf("edits[%d]", i)
		}
		switch {
		case edit.OldText == "":
			return nil, errs.InvalidArgument.Errorf(`%s needs an "old_text" that is not empty; to make or replace a whole file, call write`, subject)
		case edit.NewText == nil:
			return nil, errs.InvalidArgument.Errorf(`%s needs the argument "new_text"; an empty one deletes old_text`, subject)
		}
		edits = append(edits, wire.Replacement{Old: edit.OldText, New: *edit.NewText, All: edit.ReplaceAll})
	}
	_, errCharset := content.LookupCharset(r.Charset)
	return edits, cmp.Or(checkPath("path", r.Path), errCharset)
}

func editDetail(edits []wire.Replacement) string {
	details := make([]string, len(edits))
	for i, edit := range edits {
		heading := "Replace:\n"
		if edit.All {
			heading = "Replace every:\n"
		}
		details[i] = heading + edit.Old + "\nWith:\n" + edit.New
	}
	return strings.Join(details, "\n\n")
}

// recordFile checkpoints the change of a file that the caller named, and that lies at resolved.
func (c *allowedCall) recordFile(ctx context.Context, name, resolved string) string {
	inside, err := c.layout.inWorkspace(resolved)
	outcome, _ := c.checkpointWith(ctx, name, func(ctx context.Context, cause workspace.Cause) (workspace.Outcome, error) {
		cause.Edited = []string{inside}
		return c.conn.Workspace.Record(ctx, cause)
	})
	switch configured := &c.loaded.Config.Workspace; {
	case err != nil:
		c.note("That file is outside the workspace, so no checkpoint holds it and apply leaves it out.")
		return outcome.Checkpoint
	case ignore.Compile(c.conn.Rules().Exclude).Match(inside, false) || ignore.Compile(configured.Caches).Match(inside, false):
		c.note("That file is under workspace.exclude or workspace.caches, holds a secret, or is in a folder that each machine builds for itself, so no checkpoint holds it and apply leaves it out.")
		return outcome.Checkpoint
	}
	return cmp.Or(outcome.Checkpoint, outcome.Head) // a call beside this one may have recorded the change
}
