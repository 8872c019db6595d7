package workspace

import (
	"context"
	"slices"

	"sandbox-mcp/internal/checkpoint"
	"sandbox-mcp/internal/merge"
	"sandbox-mcp/internal/tree"
)

// keepApplies gives a state that is restored or forked its base. That rewinds over pulls, and never over an
// apply or its undo: going back is one more edit, which the next apply brings to the project.
func (t *turn) keepApplies(ctx context.Context, s state) (_ state, notice string, err error) {
	if s.root == s.base && s.id == "" {
		return s, "", nil
	}
	s.base, err = t.withUnnumbered(ctx, s.baseOf, s.base)
	return s, "", err
}

// withUnnumbered adds to a base the later applies that only the history tells of: those of a custom
// strategy, and those of format 1.
func (t *turn) withUnnumbered(ctx context.Context, c *checkpoint.Checkpoint, base tree.Hash) (tree.Hash, error) {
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
			base, _, err = t.carry(ctx, before.Base, apply.Base, base)
		}
	}
	return base, err
}

// since returns a checkpoint and those after it in its thread.
func (h Thread) since(ctx context.Context, c *checkpoint.Checkpoint) ([]checkpoint.Checkpoint, error) {
	for n := 16; ; n *= 16 {
		recent, err := h.Store.Recent(ctx, c.Thread, n)
		i := slices.IndexFunc(recent, func(other checkpoint.Checkpoint) bool { return other.ID == c.ID })
		if err != nil || i >= 0 || len(recent) < n {
			slices.Reverse(recent[:i+1])
			return recent[:i+1], err
		}
	}
}

// carry makes in a base the changes between two states, apart from those to lines that it has in another form.
func (t *turn) carry(ctx context.Context, from, to, base tree.Hash) (_ tree.Hash, left []string, _ error) {
	merged, err := merge.Trees(ctx, t.batch, from, to, base, merge.Options{
		OnConflict: merge.KeepTarget, Include: func(d tree.Delta) bool { return !tree.InGit(d.Path) },
	})
	return merged.Root, merged.Conflicts, err
}
