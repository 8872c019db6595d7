package service

import (
	"cmp"
	"context"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// A ChosenFile is a change that a person picked from a [ReviewResult]. An action on it is a conflict unless the change
// is still exactly the one that was shown.
type ChosenFile struct {
	Key  string `json:"key"`
	Path string `json:"path"` // names it in the history and the audit log
}

func keysOf(chosen []ChosenFile) (keys []string) {
	for _, file := range chosen {
		keys = append(keys, file.Key)
	}
	return keys
}

func someChosen(chosen []ChosenFile) string {
	var paths []string
	for _, file := range chosen {
		paths = append(paths, file.Path)
	}
	return some(paths)
}

// A DiscardRequest names the changes to take back.
type DiscardRequest struct {
	Target
	Chosen []ChosenFile `json:"chosen"`
}

// An UndoRequest names the step or the apply to take back.
type UndoRequest struct {
	Target
	Checkpoint string `json:"checkpoint"` // that it made; for [Service.UndoApply], "" is whichever apply came last
}

// A ChangeResult says what a discard or the undo of a step did to the workspace.
type ChangeResult struct {
	Changes
	Checkpoint string `json:"checkpoint" mask:"-"`
	Notes
}

// Discard takes back the sandbox's changes to some files. Only a [Caller.User] may.
func (s *Service) Discard(ctx context.Context, caller Caller, request DiscardRequest) (ChangeResult, error) {
	var invalid error
	if len(request.Chosen) == 0 {
		invalid = errs.InvalidArgument.Errorf("choose the files to discard")
	}
	return perform(ctx, s, caller, changeOperation(ctx, toolDiscard, request.Target, someChosen(request.Chosen), invalid,
		func(w *workspace.Workspace, cause workspace.Cause) (workspace.Outcome, error) {
			return w.Discard(ctx, keysOf(request.Chosen), cause)
		}))
}

// UndoStep takes back a discard or a pull, and keeps later work. Only a [Caller.User] may.
func (s *Service) UndoStep(ctx context.Context, caller Caller, request UndoRequest) (ChangeResult, error) {
	return perform(ctx, s, caller, changeOperation(ctx, "undo", request.Target, request.Checkpoint, nil,
		func(w *workspace.Workspace, cause workspace.Cause) (workspace.Outcome, error) {
			return w.UndoStep(ctx, request.Checkpoint, cause)
		}))
}

// toolDiscard names a discard in checkpoints and the audit log.
const toolDiscard = "discard"

// changeOperation is a person's change to the workspace. The sandbox is not prepared for it, since an automatic pull
// would change what they were shown.
func changeOperation(ctx context.Context, tool string, target Target, subject string, invalid error,
	change func(*workspace.Workspace, workspace.Cause) (workspace.Outcome, error),
) operation[ChangeResult] {
	return operation[ChangeResult]{
		tool: tool, target: target, needs: needs{existing: true},
		judge: func(c *call) (gate.Action, error) {
			return askedByUser(subject), cmp.Or(c.needUser(tool), c.needOwnProject(), invalid)
		},
		run: func(c *allowedCall) (ChangeResult, error) {
			if err := c.connect(ctx); err != nil {
				return ChangeResult{}, err
			}
			outcome, err := change(c.conn.Workspace, c.cause(subject))
			return ChangeResult{Changes: c.layout.outcome(outcome), Checkpoint: outcome.Checkpoint}, err
		},
	}
}

// Capture takes a checkpoint of what background processes have changed since the last one, if anything.
func (s *Service) Capture(ctx context.Context, caller Caller, target Target) (SnapshotResult, error) {
	return perform(ctx, s, caller, operation[SnapshotResult]{
		tool: "diff", target: target,
		needs: needs{sandbox: true, existing: true, setup: sandbox.SetupUnneeded, storesState: true},
		judge: always("look for changes"),
		run: func(c *allowedCall) (SnapshotResult, error) {
			outcome, err := c.conn.Workspace.Capture(ctx)
			c.backend.noteUnsaved(ctx, c.conn, err, c.recordMasker())
			return SnapshotResult{Checkpoint: outcome.Checkpoint, Sandbox: c.name}, err
		},
	})
}
