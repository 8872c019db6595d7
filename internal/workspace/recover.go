package workspace

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

// labelInDoubt labels a checkpoint of the files as a power cut left them. Having a label keeps it from being pruned.
const labelInDoubt = "in-doubt"

// Prepare runs before each call. It recovers from a power cut or an interrupted edit, and pulls the project's
// changes if the sandbox has no work of its own. The notice, which is mostly "", is a line for the call's result.
func (w *Workspace) Prepare(ctx context.Context) (string, error) {
	w.prepareMu.Lock()
	defer w.prepareMu.Unlock()
	var recovery string
	if !w.recovered {
		var err error
		if recovery, err = w.recover(ctx); errors.Is(err, wire.ErrLost) || ctx.Err() != nil {
			return "", err
		}
	}
	notice, err := w.autoPull(ctx)
	return strings.TrimSpace(recovery + " " + notice), err
}

// recover checks once for a power cut or an interrupted edit, and recovers from it. If that fails, commands must still
// run, since only they can bring a workspace back under a size limit. Each later scan tries again.
func (w *Workspace) recover(ctx context.Context) (notice string, _ error) {
	head, err := w.head(ctx)
	if err != nil {
		return "", err
	}
	pending, err := wire.FolderPending.Call(ctx, w.session, wire.None{})
	if err != nil {
		return "", err
	}
	if pending.InDoubt || pending.Journal.Head == head.ID {
		t, err := w.beginScanned(ctx)
		if err != nil && pending.InDoubt {
			return fmt.Sprintf("The sandbox's machine was restarted, and a power cut can damage files, but the workspace could not be checked: %v. "+
				"Once it can, it goes back to its last checkpoint, and what differs is saved in another.", err), err
		}
		if err != nil {
			w.recovered = ctx.Err() == nil
			return "", err
		}
		head = &t.head
		t.release()
	}
	w.recovered = true
	// Ask the history whether a recovery happened, since it may have been done by a clean-up that had no client to
	// tell.
	if !followsPowerCut(*head) {
		return "", nil
	}
	return fmt.Sprintf("The sandbox's machine went down, and the workspace's files were not as last seen, so it is back at its last checkpoint. "+
		"The files as they were found, which may be damaged, are in the checkpoint %[1]s: diff from %[1]s shows what differs. "+
		"Caches, excluded paths and files outside the workspace may be damaged too.", head.Undo), nil
}

// followsPowerCut reports whether a checkpoint is the one that went back after a power cut. Its Undo names the
// checkpoint of the doubtful files.
func followsPowerCut(c checkpoint.Checkpoint) bool {
	return c.Reason == checkpoint.Automatic && c.Undo != ""
}

// recoverFromPowerCut runs when a scan says that the workspace may have lost writes. Unless the files are known to be
// whole, it saves them in a checkpoint of their own, and takes the workspace back to the last good one. Its results are
// those of scanOnce.
func (t *txn) recoverFromPowerCut(ctx context.Context) (bool, error) {
	if !t.scannedFully {
		if pending, err := t.scanOnce(ctx, true); err != nil || t.scanned.Doubt == nil {
			return pending, err
		}
	}
	// A folder of the host is never taken back, and a workspace with no history has nothing to go back to.
	if !t.inPlace && t.head.ID != "" && t.scanned.Doubt.WholeAfter != t.head.ID {
		if err := t.returnToLastCheckpoint(ctx); err != nil {
			return false, err
		}
	}
	if _, err := wire.FolderTrust.Call(ctx, t.session, wire.None{}); err != nil {
		return false, err
	}
	pending, err := t.scanOnce(ctx, true)
	if err == nil && t.scanned.Doubt != nil {
		err = errs.Unavailable.Errorf("the sandbox's guest still doubts its files after they were checked; stop the sandbox, and call again")
	}
	return pending, err
}

// returnToLastCheckpoint saves the doubtful files, and makes the workspace equal to the last good checkpoint. It can be
// interrupted at any step, and then be run again.
func (t *txn) returnToLastCheckpoint(ctx context.Context) error {
	if t.head.Reason == checkpoint.Automatic && t.head.Label == labelInDoubt {
		good, err := t.Find(ctx, t.head.Parent)
		if err != nil {
			return err
		}
		if err := t.appendReturn(ctx, *good); err != nil {
			return err
		}
	}
	good := t.head
	changes, err := t.compare(ctx, good.Root, t.present)
	if err != nil || !changes.any {
		return err
	}
	if err := t.saveDoubtfulFiles(ctx); err != nil {
		return err
	}
	if err := t.repairBeforeReplacing(ctx, good.Root); err != nil {
		return err
	}
	return t.edit(ctx, good.Root, wire.EditFolderRequest{})
}

// saveDoubtfulFiles appends two checkpoints: one of the present files, and one that repeats the old head. Both are
// minor, so that a restore of previous passes over them.
func (t *txn) saveDoubtfulFiles(ctx context.Context) error {
	good := t.head
	if followsPowerCut(good) {
		saved, err := t.Store.Get(ctx, good.Undo)
		if err != nil || saved != nil && saved.Root == t.present {
			return err
		}
	}
	found := t.nextCheckpoint(checkpoint.Automatic, comparison{})
	found.Label = labelInDoubt
	if err := t.append(ctx, found, Cause{Summary: "the files as found after the machine went down"}); err != nil {
		return err
	}
	return t.appendReturn(ctx, good)
}

// appendReturn appends a checkpoint that repeats the good one, after the checkpoint of the doubtful files.
func (t *txn) appendReturn(ctx context.Context, good checkpoint.Checkpoint) error {
	t.head.Applies = good.Applies
	back := t.nextCheckpoint(checkpoint.Automatic, comparison{})
	back.Root, back.Base, back.Undo = good.Root, good.Base, t.head.ID
	return t.append(ctx, back, Cause{Summary: "back to " + good.ID + " after the machine went down"})
}
