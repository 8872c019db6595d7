package workspace

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
)

// revert takes an edit from before to after back out of the state present, however far that edit got. A file that has
// been changed again since the edit stays as it is.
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

// onlyDifferences returns two states reduced to the paths in which they differ. Of the git folders, only those in
// gitDirs are kept.
func onlyDifferences(ctx context.Context, store tree.Store, from, to tree.Hash, gitDirs []string) (_, _ tree.Hash, err error) {
	whole := [2]tree.Hash{from, to}
	narrowed, err := differing(ctx, store, whole)
	for i := 0; i < len(narrowed) && err == nil; i++ {
		builder := tree.NewBuilder(store, narrowed[i])
		for _, path := range gitDirs {
			e, err := tree.Lookup(ctx, store, whole[i], path)
			if err == nil {
				err = builder.Set(ctx, path, e)
			}
			if err != nil {
				return from, to, err
			}
		}
		narrowed[i], err = builder.Finish(ctx)
	}
	return narrowed[0], narrowed[1], err
}

func differing(ctx context.Context, store tree.Store, pair [2]tree.Hash) (out [2]tree.Hash, _ error) {
	left, errLeft := tree.Load(ctx, store, pair[0])
	right, errRight := tree.Load(ctx, store, pair[1])
	if err := errors.Join(errLeft, errRight); err != nil {
		return out, err
	}
	var listings [2]tree.Tree
	for l, r := range tree.Pairs(left, right) {
		if tree.InGit(max(l.Name, r.Name)) || l.Same(r) && l.Subtree() == r.Subtree() {
			continue
		}
		if l.Kind == tree.Dir && r.Kind == tree.Dir {
			inner, err := differing(ctx, store, [2]tree.Hash{l.Hash, r.Hash})
			if err != nil {
				return out, err
			}
			l, errLeft = withSubtree(ctx, store, l, inner[0])
			r, errRight = withSubtree(ctx, store, r, inner[1])
			if err := errors.Join(errLeft, errRight); err != nil {
				return out, err
			}
			if l.Same(r) && l.Hash == r.Hash {
				continue
			}
		}
		for i, e := range []tree.Entry{l, r} {
			if e.Exists() {
				listings[i] = append(listings[i], e)
			}
		}
	}
	out[0], errLeft = store.PutTree(ctx, listings[0])
	out[1], errRight = store.PutTree(ctx, listings[1])
	return out, errors.Join(errLeft, errRight)
}

// maxLinks is how many links one path may pass, as in Linux.
const maxLinks = 40

// resolveLinks follows the links in a path within a state, whose own absolute path is root. It reports false if the
// path leaves the state, or if the links loop.
func resolveLinks(ctx context.Context, src tree.Source, state tree.Hash, root, file string) (string, bool, error) {
	at, rest := "", strings.Split(file, "/")
	for links := 0; len(rest) > 0; {
		name := rest[0]
		rest = rest[1:]
		switch {
		case name == "" || name == ".":
			continue
		case name == ".." && at == "":
			return "", false, nil
		case name == "..":
			at, _ = tree.Split(at)
			continue
		}
		e, err := tree.Lookup(ctx, src, state, tree.Join(at, name))
		if err != nil {
			return "", false, err
		}
		if e.Kind != tree.Link {
			at = tree.Join(at, name)
			continue
		}
		target := e.Target
		links++
		if links > maxLinks || path.IsAbs(target) && !tree.Within(target, root) {
			return "", false, nil
		}
		if path.IsAbs(target) {
			at, target = "", strings.TrimPrefix(target, root)
		}
		rest = append(strings.Split(target, "/"), rest...)
	}
	return at, true, nil
}
