package workspace

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/gitindex"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
)

// maxPaired is how many changes a comparison looks through for renames.
const maxPaired = 2000

// A comparison sums up how two states differ.
type comparison struct {
	any     bool // they differ in more than modification times and a refresh of git's index
	major   bool // they differ in more than what `git add` writes, too
	count   int
	listed  []tree.Change
	folders []IgnoredFolder

	folderGone bool
	pastLimit  bool // the workspace had more changes, which were too large for a checkpoint
	times      bool // a modification time outside .git differs
}

func (c comparison) outcome(checkpoint string) Outcome {
	return Outcome{Checkpoint: checkpoint, Head: checkpoint, Changed: c.listed, Count: c.count, Ignored: c.folders}
}

func (t *txn) compare(ctx context.Context, from, to tree.Hash) (comparison, error) {
	return t.compareUnder(ctx, from, to, to)
}

// compareUnder compares two states. Ignored files are listed last, by the ignore rules of the state rules.
func (t *txn) compareUnder(ctx context.Context, from, to, rules tree.Hash) (comparison, error) {
	var (
		c        comparison
		changes  []tree.Change
		deltas   []tree.Delta
		indexes  []tree.Delta
		excluded = newExclusions(t.rules, t.scanned.Hidden)
		memory   workMemory
	)
	defer memory.release()
	err := tree.Diff(ctx, t.batch, from, to, memory.counting(ctx, t.batch, from, to, func(d tree.Delta) error {
		if d.Old.Same(d.New) {
			c.times = c.times || d.Old.MTime != d.New.MTime && !tree.InGit(d.Path)
			return nil
		}
		if mayBeRefresh(d) {
			indexes = append(indexes, d)
			return nil
		}
		c.any, c.major = true, c.major || !isStaging(d)
		if !d.New.Exists() && excluded.match(d) {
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
	}))
	c.any = c.any || slices.ContainsFunc(indexes, func(d tree.Delta) bool { return !t.isRefresh(ctx, d) })
	// This runs after every call, so it finds only the renames that need no file to be read.
	noteRenames(changes[:len(deltas)], merge.EqualRenames(deltas))
	c.count, c.listed = len(changes), changes
	if err != nil || len(changes) < 2 {
		return c, err
	}
	sides := t.ignored(ctx, rules, t.head.Base)
	c.folders = ignoredFolders(changes, sides)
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

// An IgnoredFolder sums up the changes in a folder that git ignores, such as node_modules.
type IgnoredFolder struct {
	Path      string
	Operation tree.Operation // of all its changes, or else modified
	Count     int
}

// ignoredFolders finds the outermost ignored folders among changes, which are in the order of a walk. It returns at
// most MaxListed.
func ignoredFolders(changes []tree.Change, sides ignore.Sides) (folders []IgnoredFolder) {
	outermost := map[string]string{"": ""}
	var find func(dir string) string
	find = func(dir string) string {
		found, known := outermost[dir]
		if !known {
			parent, _ := tree.Split(dir)
			if found = find(parent); found == "" && sides.Ignored(dir, true) {
				found = dir
			}
			outermost[dir] = found
		}
		return found
	}
	for _, change := range changes {
		dir, _ := tree.Split(change.Path)
		switch path, last := find(dir), len(folders)-1; {
		case path == "":
		case last >= 0 && folders[last].Path == path:
			folders[last].Count++
			if folders[last].Operation != change.Operation {
				folders[last].Operation = tree.Modified
			}
		case len(folders) < MaxListed:
			folders = append(folders, IgnoredFolder{path, change.Operation, 1})
		}
	}
	return folders
}

// testCaches are the files and folders that running tests or linters leaves behind, and that nobody means as a change.
var testCaches = []string{
	"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".coverage", ".nyc_output", ".eslintcache",
	".phpunit.cache", ".phpunit.result.cache", ".rspec_status", "node_modules/.cache", "node_modules/.vite", "node_modules/.vite-temp",
	"node_modules/.vitest", "tmp/cache/bootsnap",
}

// isTestCache reports whether a path is one of the testCaches, or lies in one.
func isTestCache(path string) bool {
	if strings.HasSuffix(path, ".pyc") || strings.HasSuffix(path, ".tsbuildinfo") {
		return true
	}
	path = "/" + path + "/"
	return slices.ContainsFunc(testCaches, func(cache string) bool { return strings.Contains(path, "/"+cache+"/") })
}

// isChange reports whether a delta is a change in itself. A new modification time is not, and neither is a folder that
// is only added or deleted along with the files in it.
func isChange(d tree.Delta) bool {
	withContent := !d.Old.Exists() && d.New.Count > 0 || !d.New.Exists() && d.Old.Count > 0
	return !d.Old.Same(d.New) && !withContent
}

// anyChange reports whether two states differ, apart from the paths that passOver selects and everything below those.
func anyChange(ctx context.Context, src tree.Source, from, to tree.Hash, passOver func(tree.Delta) bool) (bool, error) {
	err := tree.Diff(ctx, src, from, to, func(d tree.Delta) error {
		switch {
		case d.Old.IsLeaf() && d.Old.Same(d.New), passOver(d):
			return fs.SkipDir
		case isChange(d):
			return fs.SkipAll
		}
		return nil
	})
	if errors.Is(err, fs.SkipAll) {
		return true, nil
	}
	return false, err
}

// maxIndexCompared bounds a git index that is read to see what changed in it.
const maxIndexCompared = 64 << 20

// refreshGit has the guest update the file times in git's indexes, so that the next git command need not read every
// file. Call it only after an edit is recorded: the undo of an unrecorded edit would take the refreshed index for a
// command's work.
func refreshGit(ctx context.Context, session *wire.Session, request wire.RefreshGitRequest) {
	_, _ = wire.FolderRefreshGit.Call(ctx, session, request) // Git mends a stale index by itself.
}

// mayBeRefresh reports whether a change could be only a refresh of the file times in git's index. It reads no content.
func mayBeRefresh(d tree.Delta) bool {
	return d.Old.Kind == tree.File && d.New.Kind == tree.File && d.Old.Size == d.New.Size && d.New.Size <= maxIndexCompared && isGitIndex(d.Path)
}

// isRefresh reads both versions of an index, and reports whether they differ in file times alone. One that cannot be
// read counts as changed.
func (t *txn) isRefresh(ctx context.Context, d tree.Delta) bool {
	files := t.trees(ctx)
	same := gitindex.SameButStat(files.Content(d.Old, d.Old.Size), files.Content(d.New, d.New.Size))
	return same && files.Err == nil
}

// isStaging reports whether a change is one that `git status` or `git add` makes: to the index, or a new object.
func isStaging(d tree.Delta) bool {
	_, inside, ok := strings.Cut("/"+d.Path, "/.git/")
	return ok && (isGitIndex(d.Path) || !d.Old.Exists() && strings.Contains("/"+inside+"/", "/objects/"))
}

// isGitIndex reports whether a path is the index of a git repository, or a shared part of one.
func isGitIndex(path string) bool {
	dir, name := tree.Split(path)
	return (name == "index" || strings.HasPrefix(name, "sharedindex.")) && tree.InGit(dir) && !strings.Contains(dir+"/", "/refs/")
}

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
	history, err := t.allWithoutNotes(ctx, t.ID())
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
