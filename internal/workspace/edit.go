package workspace

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"time"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

// finishTimeout bounds the steps that go on after their call was cancelled, so that no edit is left half made.
const finishTimeout = 10 * time.Minute

// uninterrupted returns a context for steps that must finish even if the call is cancelled.
func uninterrupted(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), finishTimeout)
}

// An editor is a [folder.Editor], here or in a guest.
type editor interface {
	Add(op folder.Op, content io.Reader) error
	Commit() error
}

// A rewrite turns one state of a folder into another.
type rewrite struct {
	objects  checkpoint.Objects
	from, to tree.Hash
	skip     func(tree.Delta) bool // may be nil
	keepTime func(tree.Delta) bool // selects what gets its recorded modification time; the rest gets the current time
	// atHand, if not nil, returns an op's content where that is cheaper than reading the store.
	atHand func(folder.Op) ([]byte, bool)
}

// ops visits what has to be done, a folder before its content.
func (r rewrite) ops(ctx context.Context, visit func(folder.Op) error) error {
	return tree.Diff(ctx, r.objects, r.from, r.to, func(d tree.Delta) error {
		if r.skip != nil && r.skip(d) {
			return fs.SkipDir
		}
		op := folder.Op{Path: d.Path, Old: d.Old, New: d.New, Touch: d.New.Exists() && !r.keepTime(d)}
		if op.Touch && d.Old.Same(d.New) {
			return nil
		}
		return visit(op)
	})
}

// stage adds the operations to an edit. It reads each blob to its end, so a damaged one is found before anything
// changes.
func (r rewrite) stage(ctx context.Context, to editor) error {
	var (
		memory workMemory
		size   int64
	)
	defer memory.release()
	return r.ops(ctx, func(op folder.Op) error {
		if !op.NeedsContent() {
			return to.Add(op, nil)
		}
		if size += op.New.Size; size > manyBytes {
			if err := memory.take(ctx, 0); err != nil {
				return err
			}
		}
		if r.atHand != nil {
			if content, ok := r.atHand(op); ok {
				return to.Add(op, bytes.NewReader(content))
			}
		}
		blob, err := r.objects.OpenBlob(ctx, op.New.Hash)
		if err == nil {
			err = errors.Join(to.Add(op, blob), blob.Close())
		}
		if errs.ClassOf(err) == errs.Corrupt {
			return fmt.Errorf("the stored content of %q is damaged, so nothing was changed: %w", op.Path, err)
		}
		return err
	})
}

// rewrite returns the rewrite from the present state to target. It leaves excluded paths alone.
func (t *txn) rewrite(ctx context.Context, target tree.Hash) rewrite {
	excluded, ignored := newExclusions(t.rules, t.scanned.Hidden), t.ignored(ctx, target, t.head.Base)
	return rewrite{
		objects: t.batch, from: t.present, to: target,
		skip: func(d tree.Delta) bool { return excluded.match(d) || t.inPlace && tree.InGit(d.Path) },
		// This keeps build tools right. Their outputs, which git ignores, get their old times. Sources get the current
		// time, and so are newer than any output. Git's index keeps its time, which git compares its entries' with.
		keepTime: func(d tree.Delta) bool {
			if tree.InGit(d.Path) {
				return isGitIndex(d.Path) && !d.Old.Same(d.New)
			}
			return ignored.Ignored(d.Path, d.New.Kind == tree.Dir)
		},
	}
}

// edit has the guest make the workspace equal to target. It records nothing.
func (t *txn) edit(ctx context.Context, target tree.Hash, request wire.EditFolderRequest) error {
	guest, err := wire.EditFolder(ctx, t.session, request)
	if err != nil {
		return err
	}
	defer guest.Close()
	change, to := t.rewrite(ctx, target), editor(guest)
	// An edit that overwrites regardless cannot rely on what the files hold.
	if t.session.Remote() && (request.Careful || request.CarefulIfBusy) {
		if to, err = withDeltas(ctx, guest, change, t.batch); err != nil {
			return err
		}
	}
	if err := change.stage(ctx, to); err != nil {
		return err
	}
	return to.Commit()
}

// editAndRecord is the last step of a pull and of a restore. It makes the workspace equal to target, and appends next
// with the result. The present state must be in a checkpoint, and target must be committed.
//
// The guest notes the edit in a journal first, so if any step fails or the process dies, the next scan undoes it.
// Unless force is set, a file that was written since the last scan is a conflict.
func (t *txn) editAndRecord(ctx context.Context, target tree.Hash, next checkpoint.Checkpoint, force bool, cause Cause) (Outcome, error) {
	if err := t.repairBeforeReplacing(ctx, target); err != nil {
		return Outcome{}, err
	}
	before, saved := t.present, t.head.Root
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	err := t.edit(ctx, target, wire.EditFolderRequest{
		Journal: wire.Journal{Head: t.head.ID, From: before, To: target},
		Careful: next.Reason != checkpoint.Restore, CarefulIfBusy: !force,
	})
	if err == nil {
		_, err = t.scanOnce(ctx, folder.Events)
	}
	if err == nil {
		err = t.noteNewlyExcluded(ctx, target)
	}
	var changes comparison
	if err == nil {
		changes, err = t.compare(ctx, saved, t.present)
	}
	if err == nil {
		next.Root, next.Minor = t.present, !changes.major
		err = t.append(ctx, next, cause)
	}
	if err != nil {
		_ = t.scan(ctx, folder.Full) // This undoes the edit. If it fails, the next scan does.
		return Outcome{}, err
	}
	if !t.inPlace {
		refreshGit(ctx, t.session, wire.RefreshGitRequest{KeepNew: next.Reason == checkpoint.Restore})
	}
	return changes.outcome(t.head.ID), nil
}

// repairBeforeReplacing reads back the stored copy of each file that an edit to target would replace. If one is
// damaged, the workspace has the last good copy, so that is stored afresh.
func (t *txn) repairBeforeReplacing(ctx context.Context, target tree.Hash) error {
	var damaged []string
	err := t.rewrite(ctx, target).ops(ctx, func(op folder.Op) error {
		if op.Old.Kind != tree.File || op.New.Kind == tree.File && op.New.Hash == op.Old.Hash {
			return nil
		}
		err := t.batch.CheckBlob(ctx, op.Old.Hash)
		if errs.ClassOf(err) == errs.Corrupt {
			damaged, err = append(damaged, op.Path), nil
		}
		return err
	})
	if err != nil || len(damaged) == 0 {
		return err
	}
	scanned, err := wire.Scan(ctx, t.session, wire.ScanRequest{Rules: t.rules})
	if err != nil {
		return err
	}
	defer scanned.Close()
	in := ingester{batch: t.batch, from: scanned, rules: t.rules}
	for _, path := range damaged {
		in.files = append(in.files, wantedFile{path: path, entry: &tree.Entry{}})
	}
	if err := in.fetchFiles(ctx); err != nil {
		return err
	}
	return t.batch.Commit(ctx)
}

// labelInDoubt labels a checkpoint of the files as a power cut left them. Having a label keeps it from being pruned.
const labelInDoubt = "in-doubt"

// Prepared is what [Workspace.Prepare] has to tell, which is mostly nothing.
type Prepared struct {
	Notes   []string // lines for the call's result
	Lasting []string // those of the notes that will hold for later calls too
	// Behind is set if the project has changed again, and the sandbox could not follow. It is the same until the next
	// pull or apply.
	Behind string
}

// Prepare runs before each call. It recovers from a power cut or an interrupted edit, and pulls the project's
// changes if the sandbox has no work of its own.
func (w *Workspace) Prepare(ctx context.Context) (Prepared, error) {
	w.prepareMu.Lock()
	defer w.prepareMu.Unlock()
	var recovery string
	if !w.recovered {
		var err error
		if recovery, err = w.recover(ctx); errors.Is(err, wire.ErrLost) || ctx.Err() != nil {
			return Prepared{}, err
		}
	}
	prepared, err := w.autoPull(ctx)
	if recovery != "" {
		prepared.Notes = slices.Insert(prepared.Notes, 0, recovery)
	}
	return prepared, err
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
	if !t.knowsHidden {
		if pending, err := t.scanOnce(ctx, folder.Full); err != nil || t.scanned.Doubt == nil {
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
	pending, err := t.scanOnce(ctx, folder.Full)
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
