package workspace

import (
	"context"
	"fmt"
	"io/fs"
	"slices"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
)

// exclusions are the paths that scans leave out: excluded ones, caches, and those that cannot be read. If a state lacks
// such a path, that does not mean that it was deleted.
type exclusions struct {
	exclude, caches *ignore.Patterns
	hidden          map[string]bool
}

func newExclusions(rules folder.Rules, hidden []folder.Hidden) exclusions {
	b := exclusions{ignore.Compile(rules.Exclude), ignore.Compile(rules.Caches), map[string]bool{}}
	for _, h := range hidden {
		b.hidden[h.Path] = true
	}
	return b
}

// match reports whether a path is left out. It does not look at the folders above, so the caller's walk must skip what
// is below a match.
func (b exclusions) match(d tree.Delta) bool {
	isDir := d.Old.Kind == tree.Dir || d.New.Kind == tree.Dir
	return b.hidden[d.Path] || b.exclude.MatchEntry(d.Path, isDir) || b.caches.MatchEntry(d.Path, isDir)
}

// noteNewlyExcluded adds to t.newlyExcluded the paths of an earlier state that the last scan left out.
func (t *txn) noteNewlyExcluded(ctx context.Context, state tree.Hash) error {
	if len(t.rules.Exclude)+len(t.rules.Caches)+len(t.scanned.Hidden) == 0 {
		return nil
	}
	excluded := newExclusions(t.rules, t.scanned.Hidden)
	return tree.Diff(ctx, t.batch, state, t.present, func(d tree.Delta) error {
		switch {
		case !d.Old.Exists():
			return fs.SkipDir
		case !d.New.Exists() && excluded.match(d):
			t.newlyExcluded = append(t.newlyExcluded, d.Path)
			return fs.SkipDir
		}
		return nil
	})
}

// withoutExcluded removes from a base the newly excluded paths that its state lacks. Otherwise a fork or restore of
// that state under other exclusions would seem to have deleted them, and an apply would delete them in the project.
func (t *txn) withoutExcluded(ctx context.Context, base, state tree.Hash) (tree.Hash, error) {
	edit := t.trees(ctx).EditState(base)
	for _, path := range t.newlyExcluded {
		if edit.Lookup(base, path).Exists() && !edit.Lookup(state, path).Exists() {
			edit.Set(path, tree.Entry{})
		}
	}
	return edit.Finish()
}

// withTaggedCaches puts back into a base the folders that left it when they got a CACHEDIR.TAG, so that a restore of
// the base brings them back.
func (t *txn) withTaggedCaches(ctx context.Context, base tree.Hash) (tree.Hash, error) {
	tagged := slices.DeleteFunc(slices.Clone(t.scanned.Hidden), func(h folder.Hidden) bool { return h.Why != folder.Tagged })
	if len(tagged) == 0 {
		return base, nil
	}
	history, err := t.Store.List(ctx, t.ID())
	if err != nil {
		return base, err
	}
	history = slices.CompactFunc(history, func(a, b checkpoint.Checkpoint) bool { return a.Base == b.Base })
	edit := t.trees(ctx).EditState(base)
	for _, h := range tagged {
		var e tree.Entry
		for i := len(history) - 1; i >= 0 && !e.Exists(); i-- {
			e = edit.Lookup(history[i].Base, h.Path)
		}
		if e.Kind == tree.Dir {
			edit.Set(h.Path, e)
		}
	}
	if base, err = edit.Finish(); err != nil {
		return base, err
	}
	// The guest's journal will name this tree, so it must survive a crash.
	return base, t.batch.Commit(ctx)
}

// cacheNotices tells of the caches that a scan found deleted, since no list of changes shows them.
func cacheNotices(scanned *wire.Scanned) []string {
	if len(scanned.DeletedCaches) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("Deleted, and will not come back with restore, since no checkpoint holds a cache: %s. Build it again if it is needed.",
		listPaths(scanned.DeletedCaches))}
}
