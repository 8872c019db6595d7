package workspace

import (
	"context"
	"math"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/workspace/treeedit"
)

// maxEnvFile bounds the files of variables that a pull merges by line.
const maxEnvFile = 1 << 20

// sideSuffixes name the files that SQLite and DuckDB keep beside a database, and that fit only that one.
var sideSuffixes = []string{"-wal", "-shm", "-journal", ".wal"}

// An ignoredPull decides what a pull does with the files that git ignores. It works on units: a top-most ignored
// folder, or a file with its side files. A mix of two installs or of two databases is broken, so each unit either comes
// over whole or stays as it is.
type ignoredPull struct {
	*txn
	selected              selection
	base, project, target tree.Hash
	onConflict            merge.Resolution

	newBase   *treeedit.Draft // which also keeps the first error
	seen      map[string]bool // the units that are decided, by their first path
	stay      map[string]bool
	merge     map[string]bool // the files that are merged by line
	conflicts []string        // the units that stay because both sides changed them
}

// mergePull is [merge.Trees] from the project into the sandbox, with the rules of [ignoredPull]. It sets the options
// that select paths. Stayed lists the ignored units that were not pulled because both sides changed them.
func (t *txn) mergePull(ctx context.Context, base, project, target tree.Hash, selected selection, options merge.Options) (merged merge.Result, stayed []string, err error) {
	// A file's side files come along, even if only the file was asked for.
	var paths []string
	for _, path := range selected.paths {
		paths = append(paths, slices.DeleteFunc(withSideFiles(path), func(side string) bool { return side != path && !selected.ignored.Ignored(side, false) })...)
	}
	selected.paths = paths
	p := ignoredPull{
		txn: t, selected: selected, base: base, project: project, target: target, onConflict: options.OnConflict,
		newBase: t.trees(ctx).EditState(base), seen: map[string]bool{}, stay: map[string]bool{}, merge: map[string]bool{},
	}
	p.newBase.Diff(treeedit.Folder(base), treeedit.Folder(project), func(d tree.Delta) bool {
		switch {
		case d.Old.IsLeaf() && d.Old.Same(d.New), !selected.reaches(d):
			return false
		case d.Old.Kind != tree.Dir && d.New.Kind != tree.Dir:
			p.decide(ctx, withSideFiles(d.Path))
			return false
		case selected.isIgnored(d):
			p.decide(ctx, []string{d.Path})
			return false
		default:
			return true
		}
	})
	if base, err = p.newBase.Finish(); err != nil {
		return merged, nil, err
	}
	options.Include = func(d tree.Delta) bool { return !p.stay[d.Path] && selected.reaches(d) }
	options.Yield = func(d tree.Delta) bool { return !p.merge[d.Path] && !selected.includes(d) }
	options.Movable = selected.movable
	if merged, err = merge.Trees(ctx, t.batch, base, project, target, options); err != nil {
		return merged, nil, err
	}
	merged.Root, err = p.backdate(ctx, merged.Root)
	return merged, p.conflicts, err
}

// withSideFiles returns the paths that go together with a file's, the main one first.
func withSideFiles(path string) []string {
	_, name := tree.Split(path)
	for _, suffix := range sideSuffixes {
		if name != suffix && strings.HasSuffix(name, suffix) {
			path = strings.TrimSuffix(path, suffix)
			break
		}
	}
	paths := []string{path}
	for _, suffix := range sideSuffixes {
		paths = append(paths, path+suffix)
	}
	return paths
}

// A member is one path of an ignored unit, with its version in each of the three states.
type member struct {
	path                  string
	base, project, target tree.Entry
	ignored               bool
}

// members returns those of the paths that exist anywhere, or nothing if none of them is ignored.
func (p *ignoredPull) members(paths []string) (members []member) {
	for _, path := range paths {
		base, project, target := p.newBase.Lookup(p.base, path), p.newBase.Lookup(p.project, path), p.newBase.Lookup(p.target, path)
		isFolder := base.Kind == tree.Dir || project.Kind == tree.Dir
		if !base.Exists() && !project.Exists() && !target.Exists() || isFolder && len(paths) > 1 {
			continue
		}
		ignored := p.selected.isIgnored(tree.Delta{Path: path, Old: base, New: project}) && p.selected.isIgnored(tree.Delta{Path: path, New: target})
		members = append(members, member{path, base, project, target, ignored})
	}
	if !slices.ContainsFunc(members, func(m member) bool { return m.ignored }) {
		return nil
	}
	return members
}

// decide decides about one unit. If only the project changed it, or the request chooses a side, it comes whole from one
// side. A .env file is merged if that is clean. Any other unit stays.
func (p *ignoredPull) decide(ctx context.Context, paths []string) {
	if p.seen[paths[0]] {
		return
	}
	p.seen[paths[0]] = true
	members := p.members(paths)
	if len(members) == 0 {
		return
	}
	var byProject, bySandbox, apart, asked bool
	for _, m := range members {
		if slices.ContainsFunc(p.selected.paths, func(path string) bool { return path != m.path && tree.Within(path, m.path) }) {
			return // A part of it was asked for.
		}
		project, sandbox := p.differ(ctx, m.path, m.base, m.project), p.differ(ctx, m.path, m.base, m.target)
		byProject, bySandbox, apart = byProject || project, bySandbox || sandbox, apart || p.differ(ctx, m.path, m.target, m.project)
		asked = asked || slices.Contains(p.selected.paths, m.path)
		if !m.ignored && project && sandbox && p.onConflict == merge.KeepSource {
			asked = true // The project's file wins the conflict, and needs its own side files.
		}
	}

	switch first := members[0]; {
	case asked && len(members) == 1 && first.project.Kind != tree.Dir && first.target.Kind != tree.Dir:
		// It is merged like any file.
	case !bySandbox, !apart, asked && p.onConflict == merge.KeepSource:
		p.setBase(members, func(m member) tree.Entry { return m.target })
	case asked && p.onConflict == merge.KeepTarget:
		p.setBase(members, func(m member) tree.Entry { return m.project })
	case p.mergesCleanly(first):
		p.merge[first.path] = true
	default:
		for _, m := range members {
			// A tracked file that the sandbox changed goes through the usual merge.
			p.stay[m.path] = m.ignored || m.target.Same(m.base)
		}
		if byProject {
			p.conflicts = append(p.conflicts, first.path)
		}
	}
}

// setBase makes one side's version of a unit the base. That side then seems unchanged, so the merge takes all of the
// other side's version.
func (p *ignoredPull) setBase(members []member, loser func(member) tree.Entry) {
	for _, m := range members {
		if m.ignored {
			p.newBase.Change(m.path, m.base, loser(m))
		}
	}
}

// differ reports whether two versions of a path differ in more than times and the caches of test runs.
func (p *ignoredPull) differ(ctx context.Context, path string, a, b tree.Entry) bool {
	if isTestCache(path) {
		return false
	}
	if isChange(tree.Delta{Old: a, New: b}) {
		return true
	}
	changed, err := anyChange(ctx, p.batch, a.Subtree(), b.Subtree(), func(d tree.Delta) bool {
		d.Path = tree.Join(path, d.Path)
		return isTestCache(d.Path) || isGitIndex(d.Path) || p.selected.excluded.match(d)
	})
	p.newBase.Fail(err)
	return changed
}

// mergesCleanly reports whether m is a .env file whose two sets of changes merge without conflict. Other ignored text
// is mostly generated, and merging two generated files gives nothing valid.
func (p *ignoredPull) mergesCleanly(m member) bool {
	if _, name := tree.Split(m.path); !strings.HasPrefix(name, ".env") && !strings.HasSuffix(name, ".env") {
		return false
	}
	var texts [3][]byte
	for i, e := range []tree.Entry{m.base, m.project, m.target} {
		if e.Kind != tree.File || e.Size > maxEnvFile || m.base.Mode != m.project.Mode && m.base.Mode != m.target.Mode {
			return false
		}
		texts[i] = p.newBase.Content(e, maxEnvFile+1)
		if !merge.IsText(texts[i]) {
			return false
		}
	}
	_, conflicts := merge.Lines(texts[0], texts[1], texts[2], merge.Options{})
	return conflicts == 0
}

// backdate makes the ignored files that arrive older than every source file that the sandbox has changed. They were
// built without those changes, and a build tool would otherwise take them for up to date.
func (p *ignoredPull) backdate(ctx context.Context, merged tree.Hash) (tree.Hash, error) {
	var arriving []tree.Delta
	err := tree.Diff(ctx, p.batch, p.target, merged, func(d tree.Delta) error {
		if d.New.Exists() && (!d.Old.Same(d.New) || d.Old.MTime != d.New.MTime) && p.selected.ignored.Ignored(d.Path, d.New.Kind == tree.Dir) {
			arriving = append(arriving, d)
		}
		return nil
	})
	if err != nil || len(arriving) == 0 {
		return merged, err
	}
	limit, all := int64(math.MaxInt64), selection{excluded: p.selected.excluded, ignored: p.selected.ignored}
	err = all.changes(ctx, p.batch, p.project, merged, func(d tree.Delta) error {
		if d.New.IsLeaf() {
			// Some tools and file systems know only seconds.
			limit = min(limit, d.New.MTime-int64(time.Second))
		}
		return nil
	})
	if err != nil {
		return merged, err
	}
	arriving = slices.DeleteFunc(arriving, func(d tree.Delta) bool { return d.New.MTime <= limit })
	// They keep their order, which says what is up to date among them.
	times := make([]int64, len(arriving))
	for i, d := range arriving {
		times[i] = d.New.MTime
	}
	slices.Sort(times)
	edit := p.newBase.EditState(merged)
	for _, d := range arriving {
		rank, _ := slices.BinarySearch(times, d.New.MTime)
		d.New.MTime = limit + int64(rank)
		edit.Set(d.Path, d.New)
	}
	return edit.Finish()
}
