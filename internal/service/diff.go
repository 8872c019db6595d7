package service

import (
	"cmp"
	"context"
	"errors"
	"math"
	"strings"
	"unicode/utf8"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

const (
	// patchPage leaves room in a result for the list of changes and the notices.
	patchPage = 22_000
	// namedPaths is how many paths a sentence names.
	namedPaths = 8
)

// Diff compares two states of the workspace. The pages of a patch add up to exactly the whole.
func (s *Service) Diff(ctx context.Context, caller Caller, request DiffRequest) (DiffResult, error) {
	return perform(ctx, s, caller, operation[DiffResult]{
		tool: "diff", target: request.Target,
		needs: needs{sandbox: true, existing: true, setup: sandbox.SetupUnneeded, storesState: true},
		judge: func(c *call) (gate.Action, error) {
			if request.Offset < 0 {
				return gate.Action{}, errs.InvalidArgument.Errorf("offset must not be negative")
			}
			subject := cmp.Or(request.From, CheckpointBase) + ".." + cmp.Or(request.To, workspace.NameNow)
			return unjudged(subject), cmp.Or(c.mayName(request.From), c.mayName(request.To))
		},
		run: func(c *allowedCall) (result DiffResult, _ error) {
			paths, err := c.layout.allInWorkspace(request.Paths)
			if err != nil {
				return result, err
			}
			page, listed := &pager{skip: request.Offset, size: patchPage}, MaxChanges
			if request.Whole {
				page.size, listed = math.MaxInt, math.MaxInt
			}
			err = c.conn.Workspace.Diff(ctx, workspace.DiffRequest{From: request.From, To: request.To, Paths: paths}, func(d *workspace.Difference) error {
				result.Changes = c.layout.changes(d.Changed, len(d.Changed), listed)
				c.maskStored(d.Secrets)
				if caller.User && !caller.Remote {
					c.masker = nil // A person's own patch must apply.
				}
				omitted, masked, err := page.fill(ctx, d, request.Style, c.masker)
				if masked {
					c.note("Secrets in this patch are shown as " + mask.Placeholder + ", so do not apply it as text. The apply tool writes the real values, and the user's `sandbox-mcp diff` shows them.")
				}
				if len(omitted) > 0 {
					c.note("The patch leaves out what is too large for one, which apply still writes: " + some(c.layout.allShown(omitted)) + ".")
				}
				return err
			})
			result.Patch = page.text()
			if page.full {
				result.Truncated, result.NextOffset = true, request.Offset+len(result.Patch)
			}
			return result, err
		},
	})
}

var errPageFull = errors.New("the page is full")

// A pager keeps one page of what is written to it, and then stops the writer.
type pager struct {
	skip, size int
	kept       strings.Builder
	full       bool
}

// fill masks the patch before it is cut into pages, and reports whether that changed it.
func (p *pager) fill(ctx context.Context, d *workspace.Difference, style merge.Style, masker *mask.Masker) (omitted []string, masked bool, err error) {
	w := &mask.Writer{Masker: masker, To: p}
	if omitted, err = d.WritePatch(ctx, w, style); err == nil {
		err = w.Flush()
	}
	if errors.Is(err, errPageFull) {
		err = nil
	}
	return omitted, w.Found, err
}

func (p *pager) Write(data []byte) (int, error) {
	skipped := min(p.skip, len(data))
	p.skip -= skipped
	rest := data[skipped:]
	if room := p.size - p.kept.Len(); len(rest) > room {
		p.kept.Write(rest[:room+1]) // one more, to see whether the cut is inside a character
		p.full = true
		return 0, errPageFull
	}
	p.kept.Write(rest)
	return len(data), nil
}

// text ends a full page after a line, or for an endless line after a character.
func (p *pager) text() string {
	page := text.Head(p.kept.String(), p.size)
	if end := strings.LastIndexByte(page, '\n'); p.full && end >= 0 {
		return page[:end+1]
	}
	return page
}

// escapeInvalid spells out each byte that is not UTF-8, as in \xe9. JSON would make them all look the same.
func escapeInvalid(s string) string {
	var escaped strings.Builder
	for i, r := range s {
		if r == utf8.RuneError && !strings.HasPrefix(s[i:], "\ufffd") {
			escaped.WriteString(text.Visible(s[i : i+1]))
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}

// some names the first few of a list.
func some(names []string) string { return text.Some(names, namedPaths) }
