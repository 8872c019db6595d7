package service

import (
	"context"
	"io"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

// These operations serve a client whose own tools work on whole files, and make one change out of several calls.
// Their paths start where commands do, and they act on the caller's own sandbox.

// A StatResult describes a file.
type StatResult struct {
	Notes
	Info    wire.FileInfo
	Entries []wire.FileInfo // only from [Service.ListFolder]
}

// Stat describes a file. With follow, a link stands for its target.
func (s *Service) Stat(ctx context.Context, caller Caller, path string, follow bool) (StatResult, error) {
	stat := wire.Lstat
	if follow {
		stat = wire.Stat
	}
	op := lookUp(path, func(c *allowedCall) (StatResult, error) {
		info, err := callGuest(ctx, c, stat, c.readablePath(ctx, path))
		return StatResult{Info: info}, err
	})
	op.needs.oneTrip = true
	return perform(ctx, s, caller, op)
}

// ListFolder describes what is in a folder, without following the links in it.
func (s *Service) ListFolder(ctx context.Context, caller Caller, path string) (StatResult, error) {
	return perform(ctx, s, caller, lookUp(path, func(c *allowedCall) (StatResult, error) {
		entries, err := wire.ReadDir(ctx, c.conn.Session, c.readablePath(ctx, path))
		return StatResult{Entries: entries}, err
	}))
}

// lookUp is an operation that sees only names, sizes and times. A client makes dozens of these before its first step.
func lookUp(path string, run func(*allowedCall) (StatResult, error)) operation[StatResult] {
	return operation[StatResult]{
		tool: "read", needs: needs{sandbox: true, setup: sandbox.SetupUnneeded}, unaudited: true, run: run,
		judge: func(*call) (gate.Action, error) { return unjudged(path), checkPath("path", path) },
	}
}

// A FileResult holds all of a file.
type FileResult struct {
	Notes
	Content []byte
}

// ReadFile returns a whole file, with its secrets masked. [Service.Write] puts them back.
func (s *Service) ReadFile(ctx context.Context, caller Caller, path string) (FileResult, error) {
	return perform(ctx, s, caller, operation[FileResult]{
		tool: "read", needs: needs{sandbox: true, showsContent: true},
		judge: func(*call) (gate.Action, error) { return unjudged(path), checkPath("path", path) },
		run: func(c *allowedCall) (FileResult, error) {
			file, _, err := wire.Open(ctx, c.conn.Session, wire.OpenRequest{Path: c.readablePath(ctx, path)})
			if err != nil {
				return FileResult{}, err
			}
			defer file.Close()
			data, err := io.ReadAll(io.LimitReader(file, wire.MaxEdit+1))
			if err != nil {
				return FileResult{}, err
			}
			if len(data) > wire.MaxEdit {
				return FileResult{}, errs.LimitExceeded.Errorf("%s is larger than %s; work on it with a command", path, text.Size(wire.MaxEdit))
			}
			if err := c.maskNamedEnvFiles(ctx, path); err != nil {
				return FileResult{}, err
			}
			return FileResult{Content: []byte(c.masker.Mask(string(data)))}, nil
		},
	})
}

// RemoveFile removes a file, a link or an empty folder.
func (s *Service) RemoveFile(ctx context.Context, caller Caller, path string) (Notes, error) {
	return perform(ctx, s, caller, operation[Notes]{
		tool: "remove", needs: needs{sandbox: true, oneTrip: true, changesFiles: true, written: path},
		judge: func(c *call) (gate.Action, error) {
			action := gate.Action{Subject: path, Verdict: c.loaded.Policy.FileWrite(path)}
			if action.Verdict.Decision == policy.Ask {
				action.Digest, action.Detail = gate.Digest(path), "The file is deleted."
			}
			return action, checkPath("path", path)
		},
		run: func(c *allowedCall) (Notes, error) {
			if _, err := callAndScan(ctx, c, wire.Remove, wire.RemoveRequest{Path: c.layout.file(path)}); err != nil {
				return Notes{}, err
			}
			c.checkpoint(ctx, path)
			return Notes{}, nil
		},
	})
}

// A RecordRequest describes earlier calls, for the checkpoint that they share.
type RecordRequest struct {
	Tool, Subject string
	Edited        []string  // the files that they wrote themselves, with no command
	Began         time.Time // when the first of them began
}

// Record takes the checkpoint of earlier calls: see [Caller.RecordsLater].
func (s *Service) Record(ctx context.Context, caller Caller, request RecordRequest) (Notes, error) {
	return perform(ctx, s, caller, operation[Notes]{
		tool: request.Tool, needs: needs{effect: workspace.Runs}, judge: always(request.Subject),
		run: func(c *allowedCall) (Notes, error) {
			// It only connects, since following the project first would record the changes as nobody's.
			if err := c.connect(ctx); err != nil {
				return Notes{}, err
			}
			c.began, c.due = request.Began, time.Now().Add(DefaultWait)
			c.checkpointWith(ctx, request.Subject, func(ctx context.Context, cause workspace.Cause) (workspace.Outcome, error) {
				for _, name := range request.Edited {
					if inside, err := c.layout.inWorkspace(name); err == nil {
						cause.Edited = append(cause.Edited, inside)
					}
				}
				return c.conn.Workspace.Record(ctx, cause)
			})
			return Notes{}, nil
		},
	})
}
