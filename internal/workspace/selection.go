package workspace

import (
	"cmp"
	"context"
	"io/fs"
	"slices"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// A selection says which changes diff, apply and pull are about.
type selection struct {
	excluded exclusions
	ignored  ignore.Sides
	paths    []string // none means all
}

// isIgnored reports whether git ignores a path, in each of the two versions that exists.
func (s selection) isIgnored(d tree.Delta) bool {
	for _, e := range []tree.Entry{d.Old, d.New} {
		if e.Exists() && !s.ignored.Ignored(d.Path, e.Kind == tree.Dir) {
			return false
		}
	}
	return true
}

// reaches reports whether a path is one of the selected paths, is below one, or is a folder above one. Paths in .git
// and excluded paths never are.
func (s selection) reaches(d tree.Delta) bool {
	return !tree.InGit(d.Path) && !s.excluded.match(d) && (len(s.paths) == 0 ||
		slices.ContainsFunc(s.paths, func(p string) bool { return tree.Within(p, d.Path) || tree.Within(d.Path, p) }))
}

// passes reports whether a folder that the selection reaches is only above the selected paths.
func (s selection) passes(folder string) bool {
	return len(s.paths) > 0 && !slices.ContainsFunc(s.paths, func(p string) bool { return tree.Within(folder, p) })
}

// movable reports whether a path can be an end of a rename, whether or not it is among the selected paths.
func (s selection) movable(d tree.Delta) bool {
	return !tree.InGit(d.Path) && !s.excluded.match(d) && !s.isIgnored(d)
}

// covers is reaches for a single file. It also checks the folders above, which a walk would have skipped.
func (s selection) covers(path string) bool {
	for dir, _ := tree.Split(path); dir != ""; dir, _ = tree.Split(dir) {
		if s.excluded.match(tree.Delta{Path: dir, New: tree.Entry{Kind: tree.Dir}}) {
			return false
		}
	}
	return s.reaches(tree.Delta{Path: path})
}

// includes is reaches, except that an ignored file counts only if the request names it, or an ignored folder above it.
func (s selection) includes(d tree.Delta) bool {
	return s.reaches(d) && (!s.isIgnored(d) || slices.ContainsFunc(s.paths, func(p string) bool {
		return tree.Within(p, d.Path) || p != "" && tree.Within(d.Path, p) && s.ignored.Ignored(p, true)
	}))
}

// changes visits the selected changes to files and links.
func (s selection) changes(ctx context.Context, src tree.Source, from, to tree.Hash, visit func(tree.Delta) error) error {
	err := tree.Diff(ctx, src, from, to, func(d tree.Delta) error {
		switch {
		case d.Old.IsLeaf() && d.Old.Same(d.New):
			return nil
		case !s.includes(d):
			return fs.SkipDir
		case d.Operation() == "":
			return nil
		default:
			return visit(d)
		}
	})
	if err != nil {
		return err
	}
	return s.ignored.Err()
}

// checkPaths refuses a path that is in none of the states, since it is most likely mistyped.
func (t *txn) checkPaths(ctx context.Context, paths []string, roots ...tree.Hash) error {
	files := t.trees(ctx)
	for _, path := range paths {
		if path != "" && !tree.ValidPath(path) {
			return errs.InvalidArgument.Errorf("the path %q is not inside the workspace", path)
		}
		if !slices.ContainsFunc(roots, func(root tree.Hash) bool { return files.Lookup(root, path).Exists() }) {
			return cmp.Or(files.Err, absent(path, "is on neither side, or is excluded; call diff to list what changed"))
		}
	}
	return nil
}
