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

// restore does the work of [Workspace.Restore] after a full scan, which found the changes in unsaved.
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
		err = t.scan(ctx, true)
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
