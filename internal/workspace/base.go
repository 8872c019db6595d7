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

// The base is what the sandbox and the project last had in common. A pull sets it. Each apply or undo moves it too,
// also one that a fork of the sandbox made, and so each of those is numbered in the project's log. A checkpoint stores
// its base together with the number of the last write that the base includes (Applies). The functions here bring such a
// base up to date by replaying the later entries of the log.

// updateBase brings t.head.Base up to the project's last write. It is stored with the next checkpoint.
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

// resolve is [History.resolve], except that the name base stands for the base brought up to date.
func (t *txn) resolve(ctx context.Context, name string) (state, error) {
	if name != NameBase || t.head.ID == "" {
		return t.History.resolve(ctx, name)
	}
	err := t.updateBase(ctx)
	return state{root: t.head.Base, base: t.head.Base, baseOf: new(t.head)}, err
}

// withLaterApplies returns a state that is to be restored or forked, with the base that it should have now. The state's
// old base is kept, which undoes later pulls, but later applies are added to it, since the project still has those.
// Going back to before an apply is thus an ordinary change, which the next apply brings to the project.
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

// withLoggedWrites adds to the base of checkpoint c the writes that the log has after c, up to the number last. Stuck
// lists the files at which the base cannot take an apply, because it lacks the lines that the apply changed.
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

// withoutUsersDeletions returns an apply's old base without the files that both the user and the sandbox had deleted,
// as far as root has them. A restore to before that apply then does not bring them back to the project.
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

// withOwnApply makes in a base the change that an apply made to its own base, or with undo the reverse change. Left
// lists the files at which that conflicts.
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

// withRelatedApply moves a base for an apply that a related sandbox made: a fork, or the sandbox that this one was
// forked from. Only shared work counts. That is what was unapplied at the fork, and is still in both the apply and
// root, this sandbox's files.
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
		// The part that the other sandbox's base had already was brought by an earlier apply.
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

// withUnloggedApplies adds to a base the later applies that are in the history but not in the project's log: those of a
// custom strategy, and those made under state format 1.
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
		// If the files differ, a pull between the two checkpoints was pruned, and the change of base is not the apply's
		// alone.
		var between comparison
		if between, err = t.compare(ctx, before.Root, apply.Root); err == nil && !between.any {
			base, _, err = t.moveBase(ctx, before.Base, apply.Base, base)
		}
	}
	return base, err
}

// since returns a checkpoint and those after it in its history, oldest first.
func (h History) since(ctx context.Context, c *checkpoint.Checkpoint) ([]checkpoint.Checkpoint, error) {
	for n := 16; ; n *= 16 {
		recent, err := h.withoutNotes(ctx, c.History, n)
		i := slices.IndexFunc(recent, func(other checkpoint.Checkpoint) bool { return other.ID == c.ID })
		if err != nil || i >= 0 || len(recent) < n {
			slices.Reverse(recent[:i+1])
			return recent[:i+1], err
		}
	}
}

// moveBase makes in a base the changes between two states, outside .git. Where they conflict it keeps the base's lines,
// and lists the file in left.
func (t *txn) moveBase(ctx context.Context, from, to, base tree.Hash) (_ tree.Hash, left []string, _ error) {
	merged, err := merge.Trees(ctx, t.batch, from, to, base, merge.Options{
		OnConflict: merge.KeepTarget, Include: func(d tree.Delta) bool { return !tree.InGit(d.Path) },
	})
	return merged.Root, merged.Conflicts, err
}
