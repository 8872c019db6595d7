package workspace

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// The base is what the sandbox and the project last had in common. A pull sets it, and each apply or undo in the
// project's log moves it, whether the sandbox or one of its forks made that. A checkpoint has the base as it was,
// with the number of the last write that went into it.

// updateBase brings the head's base up to the project's last write. The next checkpoint records that.
func (t *txn) updateBase(ctx context.Context) error {
	if t.project == nil || t.head.ID == "" {
		return nil
	}
	last, err := t.project.lastNumber(ctx)
	if err != nil || last <= t.head.Applies {
		return err
	}
	base, _, err := t.withLoggedWrites(ctx, &t.head, t.head.Base, last)
	if err == nil {
		t.head.Base, t.head.Applies = base, last
	}
	return err
}

// resolve is [Thread.resolve], with the base that the turn has.
func (t *txn) resolve(ctx context.Context, name string) (state, error) {
	if name != NameBase || t.head.ID == "" {
		return t.History.resolve(ctx, name)
	}
	err := t.updateBase(ctx)
	return state{root: t.head.Base, base: t.head.Base, baseOf: new(t.head)}, err
}

// withLaterApplies gives a state that is restored or forked its base. That rewinds over pulls, and never over an
// apply or its undo: going back is one more edit, which the next apply brings to the project.
func (t *txn) withLaterApplies(ctx context.Context, s state) (_ state, notice string, err error) {
	if err := t.updateBase(ctx); err != nil || s.root == s.base && s.id == "" {
		return s, "", err
	}
	if s.base, err = t.withUnloggedApplies(ctx, s.baseOf, s.base); err != nil || t.project == nil {
		return s, "", err
	}
	var stuck []string
	if s.base, stuck, err = t.withLoggedWrites(ctx, s.baseOf, s.base, t.head.Applies); len(stuck) > 0 {
		notice = fmt.Sprintf("What was applied to %s builds on a later pull, so the next apply does not take it back. To change it, pull and edit those files.", listPaths(stuck))
	}
	return s, notice, err
}

// withLoggedWrites adds to a checkpoint's base the writes in the log since, up to a number. It lists the paths at which
// the base cannot take an apply, because it lacks the lines that were changed.
func (t *txn) withLoggedWrites(ctx context.Context, c *checkpoint.Checkpoint, base tree.Hash, last int64) (_ tree.Hash, stuck []string, _ error) {
	if last <= c.Applies {
		return base, nil, nil
	}
	all, errLog := t.project.readLog(ctx)
	own, errOwn := t.lineageOf(ctx, c)
	if err := errors.Join(errLog, errOwn); err != nil {
		return base, nil, err
	}
	for _, write := range all {
		if write.Number <= c.Applies || write.Number > last {
			continue
		}
		apply := write
		if write.Undo {
			i := slices.IndexFunc(all, func(e journalEntry) bool { return e.Number == write.Undoes })
			if i < 0 {
				continue
			}
			apply = all[i]
		}
		var left []string
		var err error
		switch point, related := own.divergedAt(apply.Lineage); {
		case own.owns(apply):
			if !write.Undo {
				apply.OldBase, err = t.withoutUsersDeletions(ctx, apply, c.Root)
			}
			if err == nil {
				base, left, err = t.withOwnApply(ctx, base, apply, write.Undo)
			}
		case related:
			base, err = t.withRelatedApply(ctx, base, c.Root, apply, point, write.Undo)
		}
		if err != nil {
			return base, nil, err
		}
		stuck = append(stuck, left...)
	}
	slices.Sort(stuck)
	return base, slices.Compact(stuck), nil
}

// withoutUsersDeletions returns an apply's old base without the files of root that it had no need to delete, since
// the user had. To go back to before such an apply does not bring them back.
func (t *txn) withoutUsersDeletions(ctx context.Context, apply journalEntry, root tree.Hash) (tree.Hash, error) {
	files := t.trees(ctx).EditState(apply.OldBase)
	files.Fail(tree.Diff(ctx, t.batch, apply.OldBase, apply.NewBase, func(d tree.Delta) error {
		if tree.InGit(d.Path) {
			return fs.SkipDir
		}
		if d.Old.IsLeaf() && !d.New.Exists() && !files.File(apply.From, d.Path).Exists() && files.File(root, d.Path).Exists() {
			files.SetFile(d.Path, tree.Entry{}, root)
		}
		return nil
	}))
	return files.Finish()
}

// withOwnApply moves a base as an apply moved its own, or for an undo moves it back.
func (t *txn) withOwnApply(ctx context.Context, base tree.Hash, apply journalEntry, undo bool) (_ tree.Hash, left []string, err error) {
	from, to := apply.OldBase, apply.NewBase
	if undo {
		from, to = to, from
	}
	if base, left, err = t.moveBase(ctx, from, to, base); err == nil {
		base, err = gitrepo.MoveBaseRefs(ctx, t.batch, base, from, to, apply.BaseGits)
	}
	if err == nil && undo {
		base, err = apply.Moves.UndoInBase(ctx, t.batch, base, apply.From)
		left = nil
	}
	return base, left, err
}

// withRelatedApply moves a base by the work that its sandbox, with the files root, shares with the one that made an
// apply: what was unapplied where the two parted, and both still have.
func (t *txn) withRelatedApply(ctx context.Context, base, root tree.Hash, apply journalEntry, point checkpoint.ForkPoint, undo bool) (tree.Hash, error) {
	parted, err := t.Store.Get(ctx, point.ID)
	if err == nil && parted == nil {
		parted, err = t.Store.Get(ctx, point.Source)
	}
	if err != nil || parted == nil {
		return base, err
	}
	files := t.trees(ctx).EditState(base)
	files.Fail(tree.Diff(ctx, t.batch, apply.OldBase, apply.NewBase, func(d tree.Delta) error {
		if tree.InGit(d.Path) {
			return fs.SkipDir
		}
		from, to := files.File(parted.Base, d.Path), files.File(parted.Root, d.Path)
		if d.Operation() == "" || from.Same(to) {
			return nil
		}
		to = files.Shared(from, files.Shared(from, to, d.New), files.File(root, d.Path))
		// What the applying sandbox had in its base already went with an earlier apply.
		earlier := files.Shared(from, to, d.Old)
		if undo {
			from, to = to, earlier
		} else {
			from = earlier
		}
		files.SetFile(d.Path, files.Merged(from, to, files.File(base, d.Path), merge.KeepTarget), root)
		return nil
	}))
	return files.Finish()
}

// withUnloggedApplies adds to a base the later applies that only the history tells of: those of a custom
// strategy, and those of format 1.
func (t *txn) withUnloggedApplies(ctx context.Context, c *checkpoint.Checkpoint, base tree.Hash) (tree.Hash, error) {
	if c.Applies > 0 {
		return base, nil
	}
	later, err := t.since(ctx, c)
	for i := 1; i < len(later) && err == nil && later[i].Applies == 0; i++ {
		before, apply := later[i-1], later[i]
		if apply.Reason != checkpoint.Apply {
			continue
		}
		// Where a pull in between was pruned, the difference of the bases is not the apply's alone.
		var between comparison
		if between, err = t.compare(ctx, before.Root, apply.Root); err == nil && !between.any {
			base, _, err = t.moveBase(ctx, before.Base, apply.Base, base)
		}
	}
	return base, err
}

// since returns a checkpoint and those after it in its history.
func (h History) since(ctx context.Context, c *checkpoint.Checkpoint) ([]checkpoint.Checkpoint, error) {
	for n := 16; ; n *= 16 {
		recent, err := h.Store.Recent(ctx, c.History, n)
		i := slices.IndexFunc(recent, func(other checkpoint.Checkpoint) bool { return other.ID == c.ID })
		if err != nil || i >= 0 || len(recent) < n {
			slices.Reverse(recent[:i+1])
			return recent[:i+1], err
		}
	}
}

// moveBase makes in a base the changes between two states, apart from those to lines that it has in another form.
func (t *txn) moveBase(ctx context.Context, from, to, base tree.Hash) (_ tree.Hash, left []string, _ error) {
	merged, err := merge.Trees(ctx, t.batch, from, to, base, merge.Options{
		OnConflict: merge.KeepTarget, Include: func(d tree.Delta) bool { return !tree.InGit(d.Path) },
	})
	return merged.Root, merged.Conflicts, err
}
