package workspace

import (
	"context"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// maxPaired is how many changes a comparison looks through for renames.
const maxPaired = 2000

// A comparison sums up how two states differ.
type comparison struct {
	any    bool // in more than times, and than a refresh of git's index
	major  bool // and in more than git's index
	count  int
	listed []tree.Change

	folderGone bool
	pastLimit  bool // there was more, which no checkpoint can hold
	times      bool // of something outside .git
}

func (c comparison) outcome(checkpoint string) Outcome {
	return Outcome{Checkpoint: checkpoint, Head: checkpoint, Changed: c.listed, Count: c.count}
}

func (t *txn) compare(ctx context.Context, from, to tree.Hash) (comparison, error) {
	return t.compareUnder(ctx, from, to, to)
}

// compareUnder takes the ignore rules, which order the list, from the state rules.
func (t *txn) compareUnder(ctx context.Context, from, to, rules tree.Hash) (comparison, error) {
	var (
		c       comparison
		changes []tree.Change
		deltas  []tree.Delta
		indexes []tree.Delta
		blind   = newBlindSpots(t.rules, t.scanned.Hidden)
	)
	err := tree.Diff(ctx, t.batch, from, to, func(d tree.Delta) error {
		if d.Old.Same(d.New) {
			c.times = c.times || d.Old.MTime != d.New.MTime && !tree.InGit(d.Path)
			return nil
		}
		if mayBeRefresh(d) {
			indexes = append(indexes, d)
			return nil
		}
		c.any, c.major = true, c.major || !staging(d)
		if !d.New.Exists() && blind.cover(d) {
			return fs.SkipDir
		}
		c.folderGone = c.folderGone || d.Old.Kind == tree.Dir && !d.New.Exists() && !tree.InGit(d.Path)
		if operation := d.Operation(); operation != "" && !tree.InGit(d.Path) {
			changes = append(changes, tree.Change{Path: d.Path, Operation: operation})
			if len(changes) <= maxPaired {
				deltas = append(deltas, d)
			}
		}
		return nil
	})
	c.any = c.any || slices.ContainsFunc(indexes, func(d tree.Delta) bool { return !t.isRefresh(ctx, d) })
	// This runs after every call, so it reads no file.
	noteRenames(changes[:len(deltas)], merge.EqualRenames(deltas))
	c.count, c.listed = len(changes), changes
	if err != nil || len(changes) < 2 {
		return c, err
	}
	sides := t.ignored(ctx, rules, t.head.Base)
	var last []tree.Change
	c.listed = nil
	for _, change := range changes {
		switch {
		case len(c.listed) == MaxListed:
			return c, nil
		case !sides.Ignored(change.Path, false):
			c.listed = append(c.listed, change)
		case len(last) < MaxListed:
			last = append(last, change)
		}
	}
	c.listed = append(c.listed, last[:min(len(last), MaxListed-len(c.listed))]...)
	return c, nil
}

// staging reports whether a change is one that `git status` or `git add` makes.
func staging(d tree.Delta) bool {
	_, inside, ok := strings.Cut("/"+d.Path, "/.git/")
	return ok && (gitIndex(d.Path) || !d.Old.Exists() && strings.Contains("/"+inside+"/", "/objects/"))
}

func gitIndex(path string) bool {
	dir, name := tree.Split(path)
	return (name == "index" || strings.HasPrefix(name, "sharedindex.")) && tree.InGit(dir) && !strings.Contains(dir+"/", "/refs/")
}

// A selection says which changes diff, apply and pull are about.
type selection struct {
	blind   blindSpots
	ignored ignore.Sides
	paths   []string // none means all
}

// isIgnored reports whether both sides of a delta are ignored, as far as they exist.
func (s selection) isIgnored(d tree.Delta) bool {
	for _, e := range []tree.Entry{d.Old, d.New} {
		if e.Exists() && !s.ignored.Ignored(d.Path, e.Kind == tree.Dir) {
			return false
		}
	}
	return true
}

// reaches reports whether a change lies on the way to, or within, the selected paths.
func (s selection) reaches(d tree.Delta) bool {
	return !tree.InGit(d.Path) && !s.blind.cover(d) && (len(s.paths) == 0 ||
		slices.ContainsFunc(s.paths, func(p string) bool { return tree.Within(p, d.Path) || tree.Within(d.Path, p) }))
}

// movable reports whether a path can be an end of a rename, whether or not it is among the selected paths.
func (s selection) movable(d tree.Delta) bool {
	return !tree.InGit(d.Path) && !s.blind.cover(d) && !s.isIgnored(d)
}

// covers is reaches for a file that no walk led to.
func (s selection) covers(path string) bool {
	for dir, _ := tree.Split(path); dir != ""; dir, _ = tree.Split(dir) {
		if s.blind.cover(tree.Delta{Path: dir, New: tree.Entry{Kind: tree.Dir}}) {
			return false
		}
	}
	return s.reaches(tree.Delta{Path: path})
}

// includes is reaches without the ignored files that no path names.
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

// An AbsentError names a path that a state lacks. It comes with [errs.NotFound].
type AbsentError struct {
	Path string
	why  string
}

func (e *AbsentError) Error() string { return e.Naming(e.Path) }

// Naming is the message with the path spelled another way.
func (e *AbsentError) Naming(path string) string { return fmt.Sprintf("the path %q %s", path, e.why) }

func absent(path, why string) error { return errs.NotFound.Errorf("%w", &AbsentError{path, why}) }

// checkPaths refuses a path that is in none of the states, since it is most likely mistyped.
func checkPaths(ctx context.Context, src tree.Source, paths []string, roots ...tree.Hash) error {
next:
	for _, path := range paths {
		if path != "" && !tree.ValidPath(path) {
			return errs.InvalidArgument.Errorf("the path %q is not inside the workspace", path)
		}
		for _, root := range roots {
			e, err := tree.Lookup(ctx, src, root, path)
			if err != nil {
				return err
			}
			if e.Exists() {
				continue next
			}
		}
		return absent(path, "is on neither side, or is excluded; call diff to list what changed")
	}
	return nil
}
