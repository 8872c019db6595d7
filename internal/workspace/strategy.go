package workspace

import (
	"context"
	"encoding/json"
	"errors"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/strategy"
)

// A Custom is a custom strategy's view. If it has a folder, that is the workspace. If not, the workspace
// is a copy as usual, and the view is saved, restored and committed along with it.
type Custom struct {
	strategy.Strategy
	Ref     strategy.Ref
	Project string // the folder that the view was made from, or ""
}

// OwnsFolder reports whether there is a view, and its folder is the workspace.
func (c *Custom) OwnsFolder() bool { return c != nil && c.Ref.Folder != "" }

// addChanges adds those that the workspace's files do not show.
func (c *Custom) addChanges(ctx context.Context, to *Difference) ([]tree.Change, error) {
	if c == nil || c.OwnsFolder() {
		return nil, nil
	}
	diff, err := c.Diff(ctx, c.Ref)
	for _, change := range diff.Entries {
		to.Changed, to.deltas = append(to.Changed, change), append(to.deltas, tree.Delta{Path: change.Path})
	}
	return diff.Entries, err
}

// addToPlan reports whether the view has anything to commit beside the files.
func (c *Custom) addToPlan(ctx context.Context, plan *Plan) (bool, error) {
	changes, err := c.addChanges(ctx, &plan.Difference)
	if err != nil || len(changes) == 0 {
		return false, err
	}
	encoded, err := json.Marshal(changes)
	plan.Digest = tree.Sum(append(encoded, plan.Digest...)).String()
	return true, err
}

// rewind has the strategy go back too, if it knows the state: the base, and what a snapshot saved.
func (t *txn) rewind(ctx context.Context, name string, target state) (err error) {
	switch {
	case t.custom == nil:
		return nil
	case name == NameBase:
		err = t.custom.Rollback(ctx, t.custom.Ref)
	case target.named:
		if err = t.custom.RestoreCheckpoint(ctx, t.custom.Ref, target.id); errors.Is(err, errs.NotFound) && t.custom.OwnsFolder() {
			err = nil // The checkpoint holds the folder anyway.
		}
	default:
		return nil
	}
	if err != nil {
		return err
	}
	return t.scan(ctx, true)
}

// commitFolder is apply where the workspace is a strategy's folder: the strategy does the writing.
func (w *Workspace) commitFolder(ctx context.Context, request ApplyRequest, cause Cause) (Applied, error) {
	if len(request.Paths) > 0 || request.Branch != "" {
		return Applied{}, errs.InvalidArgument.Errorf("a custom strategy commits all of its changes in its own way; leave out paths and branch")
	}
	t, err := w.beginScanned(ctx)
	if err != nil {
		return Applied{}, err
	}
	defer t.end()
	o, err := t.outgoing(ctx, nil, nil)
	if err != nil {
		return Applied{}, err
	}
	defer o.close()
	plan, err := o.plan(ctx, request)
	if err == nil {
		err = t.checkReviewed(ctx, request.Reviewed, plan)
	}
	if err != nil {
		return Applied{}, err
	}
	plan.Notes = nil // The strategy decides what stays behind.
	applied := Applied{Plan: *plan}
	if request.DryRun || plan.Digest == "" {
		return applied, nil
	}
	if request.Approve != nil {
		if err := request.Approve(ctx, plan); err != nil {
			return Applied{}, err
		}
	}
	if _, err := t.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return Applied{}, err
	}
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if err := t.custom.Commit(ctx, t.custom.Ref); err != nil {
		return Applied{}, err
	}
	err = t.append(ctx, checkpoint.Checkpoint{Reason: checkpoint.Apply, Root: t.present, Base: plan.base, Minor: true}, cause)
	applied.Checkpoint = t.head.ID
	return applied, err
}
