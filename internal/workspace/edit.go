package workspace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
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
	return r.ops(ctx, func(op folder.Op) error {
		if !op.NeedsContent() {
			return to.Add(op, nil)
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
	to, err := wire.EditFolder(ctx, t.session, request)
	if err != nil {
		return err
	}
	defer to.Close()
	if err := t.rewrite(ctx, target).stage(ctx, to); err != nil {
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
		_, err = t.scanOnce(ctx, false)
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
		_ = t.scan(ctx, true) // This undoes the edit. If it fails, the next scan does.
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
		in.files = append(in.files, wantedFile{path, &tree.Entry{}})
	}
	if err := in.fetchFiles(ctx); err != nil {
		return err
	}
	return t.batch.Commit(ctx)
}
