package workspace

import (
	"context"
	"errors"
	"io/fs"

	"sandbox-mcp/internal/checkpoint"
	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/folder"
	"sandbox-mcp/internal/tree"
)

// UndoApply puts back what the last apply to the project changed, whichever sandbox made it. That
// sandbox has the work as unapplied again. It is a conflict if any of those files changed since.
func (p *Project) UndoApply(ctx context.Context, store checkpoint.Store, rules folder.Rules, dryRun bool) ([]tree.Change, error) {
	if err := p.Recover(ctx, store, rules); err != nil {
		return nil, err
	}
	last, err := p.journal().Get(ctx, projectTenant, p.id())
	if err != nil {
		return nil, err
	}
	if last == nil || last.Undo {
		return nil, errs.NotFound.Errorf("there is no apply to undo in this project; only the last one can be undone, once")
	}
	t, err := New(Options{Thread: Thread{store, last.Scope, last.Sandbox}, Project: p}, Settings{Rules: rules}).lease(ctx)
	if err != nil {
		return nil, err
	}
	defer t.end()
	unlock, err := p.lock(ctx, store, rules)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if again, err := p.journal().Get(ctx, projectTenant, p.id()); err != nil || again == nil || *again != *last {
		return nil, errs.Conflict.Errorf("another apply ran meanwhile; look at the project, and try again")
	}
	return t.undo(ctx, *last, dryRun)
}

func (t *turn) undo(ctx context.Context, last journalEntry, dryRun bool) ([]tree.Change, error) {
	seen, err := t.project.view(ctx, t.batch, viewOptions{rules: t.rules, known: last.To, full: true})
	if err != nil {
		return nil, err
	}
	target, err := revert(ctx, t.batch, last.From, last.To, seen.root)
	if err != nil {
		return nil, err
	}
	if err := unchangedSince(ctx, t.batch, last, seen.root, target); err != nil {
		return nil, err
	}
	plan, err := t.plan(ctx, seen.root, target)
	if err != nil || dryRun {
		return plan.Changed, err
	}
	entry := last.inverse()
	entry.From, entry.To, entry.Checkpoint, entry.Done = seen.root, target, checkpoint.NewID(), false
	return plan.Changed, t.project.transact(ctx, transaction{
		store: t.Store, batch: t.batch, rules: t.rules, entry: entry,
		record: func(ctx context.Context) error {
			if t.head.ID == "" {
				return nil // The sandbox was removed since.
			}
			base, err := baseBefore(ctx, t.batch, last, t.head.Base)
			if err != nil {
				return err
			}
			next := t.next(checkpoint.Apply, comparison{})
			next.ID, next.Base, next.Summary = entry.Checkpoint, base, "undo of an apply"
			return t.append(ctx, next, Cause{})
		},
	})
}

// baseBefore takes an apply out of a base. Where the apply wrote a merge and the sandbox has pulled that
// since, the base becomes the project's old version, or the next pull would take the sandbox's work away.
func baseBefore(ctx context.Context, store tree.Store, last journalEntry, base tree.Hash) (tree.Hash, error) {
	builder := tree.NewBuilder(store, base)
	err := tree.Diff(ctx, store, last.From, last.To, func(d tree.Delta) error {
		if !d.New.IsLeaf() || d.Old.Same(d.New) {
			return nil
		}
		now, errNow := tree.Lookup(ctx, store, base, d.Path)
		applied, errApplied := tree.Lookup(ctx, store, last.NewBase, d.Path)
		switch err := errors.Join(errNow, errApplied); {
		case err != nil || !now.Same(d.New) || now.Same(applied):
			return err
		case d.Old.IsLeaf():
			return builder.Set(ctx, d.Path, d.Old)
		default:
			return builder.Set(ctx, d.Path, applied)
		}
	})
	if err == nil {
		base, err = builder.Finish(ctx)
	}
	if err != nil {
		return base, err
	}
	return revert(ctx, store, last.OldBase, last.NewBase, base)
}

// unchangedSince makes sure that each file that an apply wrote is still as it left it, and can go back.
func unchangedSince(ctx context.Context, src tree.Source, last journalEntry, present, target tree.Hash) error {
	var changed []string
	err := tree.Diff(ctx, src, last.From, last.To, func(d tree.Delta) error {
		if tree.InGit(d.Path) {
			return fs.SkipDir
		}
		if d.Operation() == "" {
			return nil
		}
		now, err := tree.Lookup(ctx, src, present, d.Path)
		if err != nil {
			return err
		}
		back, err := tree.Lookup(ctx, src, target, d.Path)
		if now.Kind != d.New.Kind || now.IsLeaf() && !now.Same(d.New) || d.Old.IsLeaf() && !back.Same(d.Old) {
			changed = append(changed, d.Path)
		}
		return err
	})
	if err == nil && len(changed) > 0 {
		err = conflict(changed, "they changed in the project since the apply, so nothing was undone; put them back as the apply left them, or revert by hand")
	}
	return err
}
