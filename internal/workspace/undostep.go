package workspace

import (
	"context"
	"errors"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/treeedit"
)

// UndoStep takes back what one checkpoint changed, such as a discard or a pull. Unlike a restore it keeps all later
// work, and is a conflict if any of that builds on the step.
func (w *Workspace) UndoStep(ctx context.Context, id string, cause Cause) (Outcome, error) {
	if err := w.isolation.checkPull(); err != nil {
		return Outcome{}, err
	}
	t, err := w.beginScanned(ctx)
	if err != nil {
		return Outcome{}, err
	}
	defer t.release()
	step, err := t.Find(ctx, id)
	if err != nil {
		return Outcome{}, err
	}
	if step.History != t.ID() || step.Parent == "" || step.ParentPruned || step.Reason != checkpoint.Automatic && step.Reason != checkpoint.Pull {
		return Outcome{}, errs.InvalidArgument.Errorf("the checkpoint %s is not a single edit or pull of this sandbox; restore an earlier one instead", step.ID)
	}
	before, err := t.resolve(ctx, step.Parent)
	if err == nil {
		before, _, err = t.withLaterApplies(ctx, before)
	}
	if err != nil {
		return Outcome{}, err
	}
	next := checkpoint.Checkpoint{Reason: checkpoint.Restore, Base: t.head.Base, AutoPullPaused: t.head.AutoPullPaused}
	if step.Reason == checkpoint.Pull {
		if t.head.Base != step.Base {
			return Outcome{}, errs.Conflict.Errorf("the sandbox has pulled, applied or gone back since %s, so nothing was undone; undo that first, or restore %s", step.ID, step.Parent)
		}
		next.Base, next.AutoPullPaused = before.base, true
	}
	target, err := t.withoutStep(ctx, before.root, step)
	if err != nil {
		return Outcome{}, err
	}
	if _, err := t.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return Outcome{}, err
	}
	next.Undo = t.head.ID
	return t.commitAndEdit(ctx, target, next, cause)
}

// withoutStep returns the present files without what a step changed in the state before.
func (t *txn) withoutStep(ctx context.Context, before tree.Hash, step *checkpoint.Checkpoint) (tree.Hash, error) {
	files := t.trees(ctx)
	var changedSince, indexes []string
	changedGit := false
	files.Diff(treeedit.Folder(before), treeedit.Folder(step.Root), func(d tree.Delta) bool {
		switch {
		case isGitIndex(d.Path):
			indexes = append(indexes, d.Path)
		case isStaging(d):
			return false
		case d.Operation() == "":
		case tree.InGit(d.Path):
			changedGit = true
		case !files.File(t.present, d.Path).Same(treeedit.Leaf(d.New)):
			changedSince = append(changedSince, d.Path)
		}
		return true
	})
	// A git folder is taken back whole or not at all.
	if changedGit {
		files.Diff(treeedit.Folder(step.Root), treeedit.Folder(t.present), func(d tree.Delta) bool {
			if tree.InGit(d.Path) && !isStaging(d) && d.Operation() != "" {
				changedSince = append(changedSince, d.Path)
			}
			return !isStaging(d)
		})
	}
	if files.Err == nil && len(changedSince) > 0 {
		return tree.Hash{}, conflict(changedSince, "they changed in the sandbox since "+step.ID+", so nothing was undone; to give up the later changes too, restore "+step.Parent)
	}
	target, err := revert(ctx, t.batch, before, step.Root, t.present)
	if err = errors.Join(err, files.Err); err != nil || !changedGit {
		return target, err
	}
	// Git rewrites its index unasked, and the one that fits the old commit must come back in any case.
	draft := files.EditState(target)
	for _, path := range indexes {
		draft.Set(path, files.Lookup(before, path))
	}
	return draft.Finish()
}
