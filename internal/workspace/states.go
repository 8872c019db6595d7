package workspace

import (
	"cmp"
	"context"
	"path"
	"strings"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/filename"
	"sandbox-mcp/internal/workspace/treeedit"
)

// revert takes an edit from before to after back out of the state present, however far that edit got. A file that has
// been changed again since the edit stays as it is.
func revert(ctx context.Context, batch merge.Batch, before, after, present tree.Hash) (tree.Hash, error) {
	w := treeedit.NewWriter(ctx, batch)
	reverted := revertFolder(w, before, after, present)
	return reverted, w.Err
}

func revertFolder(w *treeedit.Writer, before, after, present tree.Hash) tree.Hash {
	switch {
	case before == after:
		return present
	case present == after:
		return before
	}
	var listing tree.Tree
	intended := w.List(treeedit.Folder(after))
	for old, current := range tree.Pairs(w.List(treeedit.Folder(before)), w.List(treeedit.Folder(present))) {
		if e := revertEntry(w, old, intended.Find(max(old.Name, current.Name)), current); e.Exists() {
			listing = append(listing, e)
		}
	}
	return w.PutTree(listing)
}

func revertEntry(w *treeedit.Writer, before, after, now tree.Entry) tree.Entry {
	switch {
	case before.Same(after) && before.Subtree() == after.Subtree(), now.IsLeaf() && !now.Same(after):
		return now
	case now.Kind != tree.Dir:
		return before
	}
	hash := revertFolder(w, before.Subtree(), after.Subtree(), now.Hash)
	if before.Kind != tree.Dir && after.Kind == tree.Dir && hash == tree.Empty {
		return before
	}
	if before.Kind == tree.Dir && now.Same(after) {
		now.Mode = before.Mode
	}
	return w.WithContent(now, hash)
}

// intersect returns what two states have in common.
func intersect(w *treeedit.Writer, left, right tree.Hash) tree.Hash {
	if left == right {
		return left
	}
	var listing tree.Tree
	for l, r := range tree.Pairs(w.List(treeedit.Folder(left)), w.List(treeedit.Folder(right))) {
		if l.Kind == tree.Dir && r.Kind == tree.Dir {
			listing = append(listing, w.WithContent(l, intersect(w, l.Hash, r.Hash)))
		} else if l.Same(r) {
			listing = append(listing, l)
		}
	}
	return w.PutTree(listing)
}

// onlyDifferences returns two states reduced to the paths in which they differ. Of the git folders, only those in
// gitDirs are kept.
func onlyDifferences(w *treeedit.Writer, from, to tree.Hash, gitDirs []string) (_, _ tree.Hash) {
	var listings [2]tree.Tree
	for l, r := range tree.Pairs(w.List(treeedit.Folder(from)), w.List(treeedit.Folder(to))) {
		if tree.InGit(max(l.Name, r.Name)) || l.Same(r) && l.Subtree() == r.Subtree() {
			continue
		}
		if l.Kind == tree.Dir && r.Kind == tree.Dir {
			left, right := onlyDifferences(w, l.Hash, r.Hash, nil)
			l, r = w.WithContent(l, left), w.WithContent(r, right)
			if l.Same(r) && left == right {
				continue
			}
		}
		for i, e := range []tree.Entry{l, r} {
			if e.Exists() {
				listings[i] = append(listings[i], e)
			}
		}
	}
	left, right := w.EditState(w.PutTree(listings[0])), w.EditState(w.PutTree(listings[1]))
	for _, path := range gitDirs {
		left.Set(path, w.Lookup(from, path))
		right.Set(path, w.Lookup(to, path))
	}
	return left.Done().Hash, right.Done().Hash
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
		e, err := lookupAnySpelling(ctx, src, state, at, name)
		if err != nil {
			return "", false, err
		}
		if e.Kind != tree.Link {
			at = tree.Join(at, cmp.Or(e.Name, name))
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

// lookupAnySpelling returns the entry of a folder that has a name, or else one that the name would lead to on a Mac.
func lookupAnySpelling(ctx context.Context, src tree.Source, state tree.Hash, dir, name string) (tree.Entry, error) {
	parent, err := tree.Lookup(ctx, src, state, dir)
	if err != nil {
		return tree.Entry{}, err
	}
	listing, err := tree.Load(ctx, src, parent.Subtree())
	if e := listing.Find(name); e.Exists() || err != nil {
		return e, err
	}
	key := filename.Fold(name)
	for _, e := range listing {
		if filename.Fold(e.Name) == key {
			return e, nil
		}
	}
	return tree.Entry{}, nil
}
