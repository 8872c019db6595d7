package workspace

import (
	"context"
	"fmt"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// raiseLimits raises the size limits of this txn by the size of a state.
func (t *txn) raiseLimits(ctx context.Context, root tree.Hash) error {
	top, err := tree.Load(ctx, t.batch, root)
	size, count := top.Totals()
	if t.rules.MaxSize > 0 {
		t.rules.MaxSize += size
	}
	if t.rules.MaxFiles > 0 {
		t.rules.MaxFiles += count
	}
	return err
}

// raiseLimitsIfOver lets this txn restore a state that is over the limits, as one may be after the user lowered them.
func (t *txn) raiseLimitsIfOver(ctx context.Context, root tree.Hash) error {
	top, err := tree.Load(ctx, t.batch, root)
	if limits := (ingester{rules: t.rules}); err == nil && limits.checkLimits(top.Totals()) != nil {
		return t.raiseLimits(ctx, root)
	}
	return err
}

// rescanPastLimit is rescan for a workspace that is over a size limit. Only what was added since the head counts
// against the limits here. If even that is too much, the largest parts are moved aside, and the notice says so.
func (t *txn) rescanPastLimit(ctx context.Context) (_ comparison, notice string, _ error) {
	if err := t.raiseLimits(ctx, t.head.Root); err != nil {
		return comparison{}, "", err
	}
	unsaved, err := t.rescan(ctx)
	if errs.ClassOf(err) != errs.LimitExceeded {
		return unsaved, "", err
	}
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if notice, err = t.moveAside(ctx); err == nil {
		unsaved, err = t.rescan(ctx)
	}
	return unsaved, notice, err
}

// moveAside has the guest move the largest paths into a folder that scans leave out. A moved path that the head has
// must not then count as deleted. So the move is entered in the guest's journal like an interrupted edit, which the
// next scan undoes by putting the head's version there.
func (t *txn) moveAside(ctx context.Context) (notice string, _ error) {
	journal := func(without tree.Hash) error {
		return t.edit(ctx, t.present, wire.EditFolderRequest{Journal: wire.Journal{Head: t.head.ID, From: t.head.Root, To: without}})
	}
	// The guest chooses the paths, so until it has answered, the journal must cover all of them.
	if err := journal(tree.Empty); err != nil {
		return "", err
	}
	moved, err := wire.FolderSetAside.Call(ctx, t.session, wire.SetAsideRequest{Rules: t.rules, LeaveGit: t.inPlace})
	if err != nil {
		return "", err
	}
	if moved.Count > 0 {
		notice = fmt.Sprintf("The workspace was too large for a checkpoint, so undo lacks the present content of %s: %s. That was moved into %s/ at the workspace's root, "+
			"which is never checkpointed or applied, and may go when the sandbox is idle. Take what you need from there, and delete it to free the room.",
			text.Count(moved.Count, "path"), text.Visible(listPaths(moved.Paths)), text.Visible(moved.Folder))
	}
	if len(moved.Paths) == moved.Count {
		edit := t.trees(ctx).EditState(t.head.Root)
		for _, path := range moved.Paths {
			if tree.ValidPath(path) && edit.Lookup(t.head.Root, path).Exists() {
				edit.Set(path, tree.Entry{})
			}
		}
		without, err := edit.Finish()
		if err == nil {
			err = t.batch.Commit(ctx)
		}
		if err == nil {
			err = journal(without)
		}
		if err != nil {
			return notice, err
		}
	}
	return notice, t.raiseLimits(ctx, t.head.Root)
}
