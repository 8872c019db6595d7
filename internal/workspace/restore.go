package workspace

import (
	"context"
	"fmt"
	"strings"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

var beforeRestore = Cause{Summary: "before a restore", Action: Watches}

// A RestoreRequest names the state to go back to.
type RestoreRequest struct {
	Checkpoint string // an id, a label, base or previous

	// Connected, if not nil, reports whether the client that an author's id stands for is still connected. A restore of
	// previous then refuses to take back the change of another connected client.
	Connected func(ctx context.Context, author string) (bool, error)
}

// Restored is the result of a restore.
type Restored struct {
	Outcome
	Undo   string // the checkpoint of the state before
	Notice string // says what that checkpoint lacks, and what the next apply cannot take back
}

// Restore saves the present files, makes the workspace equal to another state, and appends that to the history. It also
// works on a workspace that is over a size limit, and then says in [Restored.Notice] what it could not save.
func (w *Workspace) Restore(ctx context.Context, request RestoreRequest, cause Cause) (Restored, error) {
	t, err := w.begin(ctx)
	if err != nil {
		return Restored{}, err
	}
	defer t.release()
	var notice string
	unsaved, err := t.rescan(ctx)
	if errs.ClassOf(err) == errs.LimitExceeded {
		// Check the name first, so that a mistyped one does not get any files moved aside.
		if err = t.CheckRestore(ctx, request.Checkpoint); err == nil {
			unsaved, notice, err = t.rescanPastLimit(ctx)
		}
	}
	var restored Restored
	if err == nil {
		unsaved.pastLimit = notice != ""
		restored, err = t.restore(ctx, request, unsaved, cause)
	}
	if err != nil && notice != "" {
		err = fmt.Errorf("%w. %s", err, notice)
	}
	restored.Notice = strings.TrimSpace(notice + " " + restored.Notice)
	return restored, err
}

// restore does the work of [Workspace.Restore] after a scan, which found the changes in unsaved.
func (t *txn) restore(ctx context.Context, request RestoreRequest, unsaved comparison, cause Cause) (Restored, error) {
	// Find the files to go back to, and the base that goes with them.
	target, err := t.resolveScanned(ctx, request.Checkpoint, unsaved)
	if err != nil {
		return Restored{}, err
	}
	next := checkpoint.Checkpoint{Reason: checkpoint.Restore, AutoPullPaused: true, Summary: "restore " + request.Checkpoint}
	if request.Checkpoint == NamePrevious {
		next.Rewound = target.id
	}
	if target, err = t.restorable(ctx, target); err != nil {
		return Restored{}, err
	}
	if err := t.raiseLimitsIfOver(ctx, target.root); err != nil {
		return Restored{}, err
	}
	if request.Checkpoint == NameBase {
		if target.base, err = t.withTaggedCaches(ctx, target.base); err != nil {
			return Restored{}, err
		}
		target.root = target.base
	}
	target, notice, err := t.withLaterApplies(ctx, target)
	if err != nil {
		return Restored{}, err
	}
	next.Base = target.base
	if err := request.checkAuthor(ctx, target.undoes, cause); err != nil {
		return Restored{}, err
	}

	// Save all that is about to be overwritten. Times count too, since they decide what is rebuilt after an undo.
	removed, err := t.removeCacheTags(ctx, target.root)
	if err == nil && removed {
		unsaved, err = t.rescan(ctx)
	}
	if err != nil {
		return Restored{}, err
	}
	if err := t.saveWithTimes(ctx, unsaved, beforeRestore); err != nil {
		return Restored{}, err
	}

	// The strategy goes back first, because that may change the files too.
	tried, err := t.isolation.restore(ctx, request.Checkpoint, target)
	if err == nil && tried {
		err = t.scan(ctx, folder.Full)
	}
	if err != nil {
		return Restored{}, err
	}
	restored, err := t.restoreFiles(ctx, target.root, next, cause)
	restored.Notice = strings.TrimSpace(notice + " " + restored.Notice)
	return restored, err
}

// checkAuthor refuses to take back a change that another client made, while that client is still connected.
func (r RestoreRequest) checkAuthor(ctx context.Context, change *checkpoint.Checkpoint, cause Cause) error {
	if change == nil || r.Connected == nil || change.Author == "" || change.Author == cause.Author {
		return nil
	}
	connected, err := r.Connected(ctx, change.Author)
	if err == nil && connected {
		err = errs.Conflict.Errorf("another connected client made the latest change (%s, checkpoint %s); to undo it anyway restore %s, or call history to find your own",
			change.Summary, change.ID, change.Parent)
	}
	return err
}

// restoreFiles makes the workspace equal to target. If a process has written since the last scan, it saves those writes
// and tries again. The last try overwrites regardless, so that a restore succeeds even against a process that never
// stops writing.
func (t *txn) restoreFiles(ctx context.Context, target tree.Hash, next checkpoint.Checkpoint, cause Cause) (restored Restored, err error) {
	const carefulTries = 2
	for try := 0; ; try++ {
		force := try == carefulTries
		restored.Undo, next.Undo = t.head.ID, t.head.ID
		restored.Outcome, err = t.editAndRecord(ctx, target, next, force, cause)
		if force && err == nil {
			restored.Notice = fmt.Sprintf("A process kept writing to files that the restore replaced, so checkpoint %s may lack its last writes. Stop it before a restore.", next.Undo)
		}
		if force || errs.ClassOf(err) != errs.Conflict {
			return restored, err
		}
		unsaved, err := t.rescan(ctx)
		if err == nil {
			err = t.saveWithTimes(ctx, unsaved, beforeRestore)
		}
		if err != nil {
			return Restored{}, err
		}
	}
}

// removeCacheTags deletes the CACHEDIR.TAG of each folder that has become a cache since target, which holds it as an
// ordinary folder. Scans then see it again, so it can be saved and restored. It reports whether it deleted any.
func (t *txn) removeCacheTags(ctx context.Context, target tree.Hash) (found bool, _ error) {
	for _, h := range t.scanned.Hidden {
		if h.Why != folder.Tagged {
			continue
		}
		e, err := tree.Lookup(ctx, t.batch, target, h.Path)
		if err == nil && e.Exists() {
			found = true
			_, err = wire.Remove.Call(ctx, t.session, wire.RemoveRequest{Path: wire.Path{Name: tree.Join(h.Path, folder.CacheTag)}})
		}
		if err != nil {
			return found, err
		}
	}
	return found, nil
}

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

// TakeBackSetup deals with what a failed set-up wrote after the checkpoint since, and returns the new head. It saves
// those files in a checkpoint. With revert it then takes them back, and returns that checkpoint as saved. A restore of
// previous passes over both steps.
//
// If other calls have taken checkpoints meanwhile, their changes cannot be told from the set-up's, so it does nothing.
func (w *Workspace) TakeBackSetup(ctx context.Context, since string, revert bool) (head, saved string, _ error) {
	t, err := w.beginScanned(ctx)
	if err != nil {
		return since, "", err
	}
	defer t.release()
	before := t.head
	changes, err := t.compare(ctx, before.Root, t.present)
	if err != nil || before.ID != since || !changes.any {
		return since, "", err
	}
	if err := t.append(ctx, t.nextCheckpoint(checkpoint.Automatic, comparison{}), Cause{Summary: "an unfinished set-up"}); err != nil {
		return since, "", err
	}
	if !revert || t.inPlace {
		return t.head.ID, "", nil
	}
	saved = t.head.ID
	err = t.repairBeforeReplacing(ctx, before.Root)
	if err == nil {
		err = t.edit(ctx, before.Root, wire.EditFolderRequest{Journal: wire.Journal{Head: saved, From: t.present, To: before.Root}, Careful: true})
	}
	if err == nil {
		_, err = t.scanOnce(ctx, folder.Events)
	}
	if err == nil {
		err = t.append(ctx, t.nextCheckpoint(checkpoint.Automatic, comparison{}), Cause{Summary: "back to before the set-up"})
	}
	if err != nil {
		_ = t.scan(ctx, folder.Full) // This undoes the edit. If it fails, the next scan does.
		return saved, "", err
	}
	return t.head.ID, saved, nil
}
