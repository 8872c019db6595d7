package workspace

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
)

// blindSpots are the paths that scans leave out. That a state lacks one does not mean that it was deleted.
type blindSpots struct {
	exclude, caches *ignore.Patterns
	hidden          map[string]bool
}

func newBlindSpots(rules folder.Rules, hidden []folder.Hidden) blindSpots {
	b := blindSpots{ignore.Compile(rules.Exclude), ignore.Compile(rules.Caches), map[string]bool{}}
	for _, h := range hidden {
		b.hidden[h.Path] = true
	}
	return b
}

// cover is for a walk that skips what is beneath a covered folder.
func (b blindSpots) cover(d tree.Delta) bool {
	isDir := d.Old.Kind == tree.Dir || d.New.Kind == tree.Dir
	return b.hidden[d.Path] || b.exclude.MatchEntry(d.Path, isDir) || b.caches.MatchEntry(d.Path, isDir)
}

// noteUnseen finds the paths of a state that the last scan left out.
func (t *txn) noteUnseen(ctx context.Context, state tree.Hash) error {
	if len(t.rules.Exclude)+len(t.rules.Caches)+len(t.scanned.Hidden) == 0 {
		return nil
	}
	blind := newBlindSpots(t.rules, t.scanned.Hidden)
	return tree.Diff(ctx, t.batch, state, t.present, func(d tree.Delta) error {
		switch {
		case !d.Old.Exists():
			return fs.SkipDir
		case !d.New.Exists() && blind.cover(d):
			t.unseen = append(t.unseen, d.Path)
			return fs.SkipDir
		}
		return nil
	})
}

// withoutUnseen takes from a base the unseen paths that its state lacks. A fork or a restore of that state
// may no longer leave them out, and an apply would then delete them in the project.
func (t *txn) withoutUnseen(ctx context.Context, base, state tree.Hash) (tree.Hash, error) {
	if len(t.unseen) == 0 {
		return base, nil
	}
	builder := tree.NewBuilder(t.batch, base)
	for _, path := range t.unseen {
		was, errWas := tree.Lookup(ctx, t.batch, base, path)
		now, errNow := tree.Lookup(ctx, t.batch, state, path)
		err := errors.Join(errWas, errNow)
		if err == nil && was.Exists() && !now.Exists() {
			err = builder.Set(ctx, path, tree.Entry{})
		}
		if err != nil {
			return base, err
		}
	}
	return builder.Finish(ctx)
}

// withTagged gives a base back the folders that left it when they got a tag, so that it can be restored whole.
func (t *txn) withTagged(ctx context.Context, base tree.Hash) (tree.Hash, error) {
	tagged := slices.DeleteFunc(slices.Clone(t.scanned.Hidden), func(h folder.Hidden) bool { return h.Why != folder.Tagged })
	if len(tagged) == 0 {
		return base, nil
	}
	history, err := t.Store.List(ctx, t.ID())
	if err != nil {
		return base, err
	}
	history = slices.CompactFunc(history, func(a, b checkpoint.Checkpoint) bool { return a.Base == b.Base })
	builder := tree.NewBuilder(t.batch, base)
	for _, h := range tagged {
		var e tree.Entry
		for i := len(history) - 1; i >= 0 && err == nil && !e.Exists(); i-- {
			e, err = tree.Lookup(ctx, t.batch, history[i].Base, h.Path)
		}
		if err == nil && e.Kind == tree.Dir {
			err = builder.Set(ctx, h.Path, e)
		}
	}
	if err != nil {
		return base, err
	}
	if base, err = builder.Finish(ctx); err != nil {
		return base, err
	}
	// The journal will name this tree, so it must outlive a crash.
	return base, t.batch.Commit(ctx)
}

// cacheNotices tells of the caches that a scan found deleted, since no list of changes shows them.
func cacheNotices(scanned *wire.Scanned) []string {
	if len(scanned.DeletedCaches) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("Deleted, and will not come back with restore, since no checkpoint holds a cache: %s. Build it again if it is needed.",
		some(scanned.DeletedCaches))}
}
