package workspace

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/internal/workspace/treeedit"
)

// A PullRequest says what to bring in from the project.
type PullRequest struct {
	Paths      []string         // none means all, with the project's commits
	OnConflict merge.Resolution // the project is the source, and the sandbox the target
	Audience   Audience

	// Chosen, if set, takes the place of Paths. It has the [FileChange.Key] of each conflict that OnConflict is to settle.
	// With Everything they must be all the conflicts, and the pull is not limited to them.
	Chosen     []string
	Everything bool
}

// Pulled is the result of a pull.
type Pulled struct {
	Outcome
	Conflicts []string // the files in which OnConflict resolved a conflict
	Notes     []string
	Lasting   []string // those of the notes that will hold for the next pull too
}

// Pull merges the project's changes into the workspace, all or nothing.
func (w *Workspace) Pull(ctx context.Context, request PullRequest, cause Cause) (Pulled, error) {
	if err := w.isolation.checkPull(); err != nil {
		return Pulled{}, err
	}
	t, err := w.beginScanned(ctx)
	if err != nil {
		return Pulled{}, err
	}
	defer t.release()
	return t.pull(ctx, request, checkpoint.Pull, cause)
}

// pull reads the project, merges it with the workspace in the store, saves the present files, and then writes the
// result into the workspace. The txn must have run a scan.
func (t *txn) pull(ctx context.Context, request PullRequest, reason checkpoint.Reason, cause Cause) (Pulled, error) {
	depth := folder.Full
	if reason == checkpoint.AutoPull {
		depth = folder.Events
	}
	project, unlock, err := t.lockProject(ctx, projectScanOptions{depth: depth})
	if err != nil {
		return Pulled{}, err
	}
	unlock()
	if len(request.Chosen) > 0 {
		if request.Paths, err = t.pathsToSettle(ctx, project, request); err != nil {
			return Pulled{}, err
		}
	}
	o, err := t.outgoing(ctx, project, nil)
	if err != nil {
		return Pulled{}, err
	}
	defer o.close()
	merged, pulled, err := o.mergeIntoSandbox(ctx, request)
	if err != nil {
		return Pulled{}, err
	}
	pulled.Head, pulled.Conflicts, pulled.Notes = t.head.ID, merged.Conflicts, append(pulled.Notes, project.tornNotices...)
	files, errFiles := t.compare(ctx, t.present, merged.Root)
	base, errBase := t.compare(ctx, t.head.Base, merged.Base)
	if err := errors.Join(errFiles, errBase); err != nil || !files.any && !base.any && !t.head.AutoPullPaused && len(merged.Conflicts) == 0 {
		return pulled, err
	}
	if _, err := t.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return Pulled{}, err
	}
	// The guest's journal will name the merged tree, so it must survive a crash.
	if err := t.batch.Commit(ctx); err != nil {
		return Pulled{}, err
	}
	if request.OnConflict == merge.KeepTarget {
		cause.Edited = merged.Conflicts
	}
	pulled.Outcome, err = t.editAndRecord(ctx, merged.Root, checkpoint.Checkpoint{Reason: reason, Base: merged.Base, Summary: "pull from the project"}, false, cause)
	return pulled, err
}

// mergeIntoSandbox merges the project's changes into the sandbox's files, in the store only. Unless the request names
// paths, the project's commits and the rest of .git come too. Of pulled, it sets only the notes.
func (o *outgoing) mergeIntoSandbox(ctx context.Context, request PullRequest) (merged merge.Result, pulled Pulled, err error) {
	if err := o.checkPaths(ctx, request.Paths, o.projectScan.root, o.head.Base, o.present); err != nil {
		return merged, pulled, err
	}
	git := &gitrepo.Incoming{Base: o.head.Base, Source: o.projectScan.root}
	if len(request.Paths) == 0 {
		if git, err = o.git.Incoming(request.OnConflict); err != nil {
			return merged, pulled, request.Audience.explainObstacle(err, "pulled")
		}
	}
	base, err := o.baseForPull(ctx, git.Base, git.Source)
	if err != nil {
		return merged, pulled, err
	}
	selected := selection{newExclusions(o.rules, slices.Concat(o.projectScan.hidden, o.scanned.Hidden)), o.selected.ignored, request.Paths}
	merged, stayed, err := o.mergePull(ctx, base, git.Source, o.present, selected, merge.Options{
		OnConflict: request.OnConflict, SourceLabel: labelProject, TargetLabel: labelSandbox,
	})
	if err = errors.Join(err, selected.ignored.Err()); err != nil {
		return merged, pulled, err
	}
	merged.Conflicts = slices.Compact(slices.Sorted(slices.Values(append(merged.Conflicts, git.Conflicts...))))
	if request.OnConflict == merge.Fail && len(merged.Conflicts) > 0 {
		return merged, pulled, conflict(merged.Conflicts, "both the project and the sandbox changed them, so nothing was pulled; "+
			request.Audience.instruction(`pull again with on_conflict "markers", "project" or "sandbox"`, "pull --on-conflict markers|project|sandbox"))
	}
	if len(stayed) > 0 {
		pulled.Notes = append(pulled.Notes, fmt.Sprintf("Not pulled, because git ignores them and both sides changed them: %s. To take one side's version whole, %s; markers merges a text file.",
			listPaths(stayed), request.Audience.pullOneSide()))
		if len(request.Paths) == 0 {
			pulled.Lasting = slices.Clone(pulled.Notes)
		}
	}
	if len(merged.Unmarked) > 0 {
		pulled.Notes = append(pulled.Notes, fmt.Sprintf("Markers cannot show the conflicts in %s, which keep the sandbox's version; %s.", listPaths(merged.Unmarked), request.Audience.pullOneSide()))
	}
	if len(request.Paths) > 0 {
		merged.Base, err = o.unselectedAsBefore(ctx, selected, base, merged.Base)
		return merged, pulled, err
	}
	withGit, err := o.git.Pull(git, merged.Base, merged.Root)
	merged.Root, merged.Base = withGit.Root, withGit.Base
	pulled.Notes = append(pulled.Notes, withGit.Notes...)
	return merged, pulled, err
}

// unselectedAsBefore is for a pull of some paths. At all other paths it takes the adjustments of baseForPull back out
// of the new base.
func (o *outgoing) unselectedAsBefore(ctx context.Context, selected selection, adjusted, base tree.Hash) (tree.Hash, error) {
	files := o.trees(ctx).EditState(base)
	files.Fail(o.selected.changes(ctx, o.batch, o.head.Base, adjusted, func(d tree.Delta) error {
		if !selected.covers(d.Path) {
			files.SetFile(d.Path, files.File(o.head.Base, d.Path), o.head.Base)
		}
		return nil
	}))
	return files.Finish()
}

// baseForPull adjusts the base of a pull's merge, so that three things hold. A file that a sparse checkout hides stays
// hidden. Uncommitted work that the sandbox dropped stays away, so that a stash can still be popped, unless the project
// has changed that file again. And where the output of a set-up conflicts with the project, the project wins.
func (o *outgoing) baseForPull(ctx context.Context, base, source tree.Hash) (tree.Hash, error) {
	files := o.trees(ctx).EditState(base)
	for _, file := range o.dropped {
		inBase := files.File(base, file.path)
		if file.conflicts || !inBase.Same(files.File(source, file.path)) || o.git.CommittedSince(file.path) {
			without := files.Merged(file.users, file.committed, inBase, merge.KeepSource)
			if !files.File(o.present, file.path).Exists() && !inBase.Same(files.File(source, file.path)) {
				without = tree.Entry{}
			}
			files.SetFile(file.path, without, source)
		}
	}
	bySetup := o.setupOutput(ctx, files.Writer)
	files.Fail(o.selected.changes(ctx, o.batch, base, source, func(d tree.Delta) error {
		switch ours := files.File(o.present, d.Path); {
		case o.git.Hidden(o.present, d.Path):
			files.SetFile(d.Path, files.File(source, d.Path), source)
		case !ours.Same(d.Old) && bySetup(d.Path):
			if _, clean := files.Merge(d.Old, d.New, ours, merge.KeepTarget); !clean {
				files.SetFile(d.Path, ours, source)
			}
		}
		return nil
	}))
	return files.Finish()
}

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
