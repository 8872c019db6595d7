package workspace

import (
	"context"
	"errors"
	"slices"

	"sandbox-mcp/internal/tree"
)

// revert returns the state present with an edit from before to after taken back, however far it got.
// What has been changed since stays.
func revert(ctx context.Context, store tree.Store, before, after, present tree.Hash) (tree.Hash, error) {
	switch {
	case before == after:
		return present, nil
	case present == after:
		return before, nil
	}
	was, errWas := tree.Load(ctx, store, before)
	meant, errMeant := tree.Load(ctx, store, after)
	now, errNow := tree.Load(ctx, store, present)
	if err := errors.Join(errWas, errMeant, errNow); err != nil {
		return present, err
	}
	var out tree.Tree
	for old, current := range tree.Pairs(was, now) {
		e, err := revertEntry(ctx, store, old, meant.Find(max(old.Name, current.Name)), current)
		if err != nil {
			return present, err
		}
		if e.Exists() {
			out = append(out, e)
		}
	}
	return store.PutTree(ctx, out)
}

func revertEntry(ctx context.Context, store tree.Store, before, after, now tree.Entry) (tree.Entry, error) {
	switch {
	case before.Same(after) && before.Subtree() == after.Subtree(), now.IsLeaf() && !now.Same(after):
		return now, nil
	case now.Kind != tree.Dir:
		return before, nil
	}
	hash, err := revert(ctx, store, before.Subtree(), after.Subtree(), now.Hash)
	if err != nil {
		return now, err
	}
	if before.Kind != tree.Dir && after.Kind == tree.Dir && hash == tree.Empty {
		return before, nil
	}
	if before.Kind == tree.Dir && now.Same(after) {
		now.Mode = before.Mode
	}
	return withSubtree(ctx, store, now, hash)
}

func withSubtree(ctx context.Context, src tree.Source, e tree.Entry, hash tree.Hash) (tree.Entry, error) {
	t, err := tree.Load(ctx, src, hash)
	e.Hash = hash
	e.Size, e.Count = t.Totals()
	return e, err
}

// intersect returns what two states have in common.
func intersect(ctx context.Context, store tree.Store, left, right tree.Hash) (tree.Hash, error) {
	if left == right {
		return left, nil
	}
	a, errA := tree.Load(ctx, store, left)
	b, errB := tree.Load(ctx, store, right)
	if err := errors.Join(errA, errB); err != nil {
		return left, err
	}
	out := slices.Grow(tree.Tree(nil), len(a))
	for l, r := range tree.Pairs(a, b) {
		if l.Kind == tree.Dir && r.Kind == tree.Dir {
			hash, err := intersect(ctx, store, l.Hash, r.Hash)
			if err == nil {
				l, err = withSubtree(ctx, store, l, hash)
			}
			if err != nil {
				return left, err
			}
		} else if !l.Same(r) {
			continue
		}
		out = append(out, l)
	}
	return store.PutTree(ctx, out)
}
