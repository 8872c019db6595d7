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
	base, _, err := t.withWrites(ctx, &t.head, t.head.Base, last)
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

// keepApplies gives a state that is restored or forked its base. That rewinds over pulls, and never over an
// apply or its undo: going back is one more edit, which the next apply brings to the project.
func (t *txn) keepApplies(ctx context.Context, s state) (_ state, notice string, err error) {
	if err := t.updateBase(ctx); err != nil || s.root == s.base && s.id == "" {
		return s, "", err
	}
	if s.base, err = t.withUnnumbered(ctx, s.baseOf, s.base); err != nil || t.project == nil {
		return s, "", err
	}
	var stuck []string
	if s.base, stuck, err = t.withWrites(ctx, s.baseOf, s.base, t.head.Applies); len(stuck) > 0 {
		notice = fmt.Sprintf("What was applied to %s builds on a later pull, so the next apply does not take it back. To change it, pull and edit those files.", some(stuck))
	}
	return s, notice, err
}

// withWrites adds to a checkpoint's base the writes in the log since, up to a number. It lists the paths at which
// the base cannot take an apply, because it lacks the lines that were changed.
func (t *txn) withWrites(ctx context.Context, c *checkpoint.Checkpoint, base tree.Hash, last int64) (_ tree.Hash, stuck []string, _ error) {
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
		switch point, related := own.parting(apply.Lineage); {
		case own.made(apply):
			if !write.Undo {
				apply.OldBase, err = t.withoutUsersDeletions(ctx, apply, c.Root)
			}
			if err == nil {
				base, left, err = t.withOwn(ctx, base, apply, write.Undo)
			}
		case related:
			base, err = t.withShared(ctx, base, c.Root, apply, point, write.Undo)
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
	files := t.editState(ctx, apply.OldBase, root)
	files.fail(tree.Diff(ctx, t.batch, apply.OldBase, apply.NewBase, func(d tree.Delta) error {
		if tree.InGit(d.Path) {
			return fs.SkipDir
		}
		if d.Old.IsLeaf() && !d.New.Exists() && !files.file(apply.From, d.Path).Exists() && files.file(root, d.Path).Exists() {
			files.set(d.Path, tree.Entry{})
		}
		return nil
	}))
	return files.done()
}

// withOwn moves a base as an apply moved its own, or for an undo moves it back.
func (t *txn) withOwn(ctx context.Context, base tree.Hash, apply journalEntry, undo bool) (_ tree.Hash, left []string, err error) {
	from, to := apply.OldBase, apply.NewBase
	if undo {
		from, to = to, from
	}
	if base, left, err = t.moveBase(ctx, from, to, base); err == nil {
		base, err = gitrepo.Advance(ctx, t.batch, base, from, to, apply.BaseGits)
	}
	if err == nil && undo {
		base, err = apply.Moves.Retreat(ctx, t.batch, base, apply.From)
		left = nil
	}
	return base, left, err
}

// withShared moves a base by the work that its sandbox, with the files root, shares with the one that made an
// apply: what was unapplied where the two parted, and both still have.
func (t *txn) withShared(ctx context.Context, base, root tree.Hash, apply journalEntry, point checkpoint.ForkPoint, undo bool) (tree.Hash, error) {
	parted, err := t.Store.Get(ctx, point.ID)
	if err == nil && parted == nil {
		parted, err = t.Store.Get(ctx, point.Source)
	}
	if err != nil || parted == nil {
		return base, err
	}
	files := t.editState(ctx, base, root)
	files.fail(tree.Diff(ctx, t.batch, apply.OldBase, apply.NewBase, func(d tree.Delta) error {
		if tree.InGit(d.Path) {
			return fs.SkipDir
		}
		from, to := files.file(parted.Base, d.Path), files.file(parted.Root, d.Path)
		if d.Operation() == "" || from.Same(to) {
			return nil
		}
		var err error
		for _, has := range []tree.Entry{d.New, files.file(root, d.Path)} {
			to, err = merge.Shared(ctx, t.batch, from, to, has)
			files.fail(err)
		}
		// What the applying sandbox had in its base already went with an earlier apply.
		earlier, err := merge.Shared(ctx, t.batch, from, to, d.Old)
		files.fail(err)
		if undo {
			from, to = to, earlier
		} else {
			from = earlier
		}
		moved, _, err := merge.Entries(ctx, t.batch, from, to, files.file(base, d.Path), merge.KeepTarget)
		files.set(d.Path, moved)
		return err
	}))
	return files.done()
}

// withUnnumbered adds to a base the later applies that only the history tells of: those of a custom
// strategy, and those of format 1.
func (t *txn) withUnnumbered(ctx context.Context, c *checkpoint.Checkpoint, base tree.Hash) (tree.Hash, error) {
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
