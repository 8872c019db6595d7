package gitrepo

import (
	"slices"
	"strings"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
)

// Start returns the files from which the sandbox's work starts. That is the base, moved to the commit that the sandbox
// switched to, or past those of its commits that the project has merged.
func (s *Sides) Start() tree.Hash {
	state := s.options.Base
	for _, r := range s.repositories {
		state = r.start(state)
	}
	return state
}

func (r *repository) start(state tree.Hash) tree.Hash {
	p := r.position()
	carried, conflicts := r.checkOutChanges(state, p.from, p.to)
	// Where the checkout conflicted, keep the base's uncommitted lines as far as the sandbox still has them. They are
	// not its work, whatever the commits have there.
	d := r.EditState(carried)
	for _, file := range conflicts {
		path := strings.TrimPrefix(file, r.dir+"/")
		from, to := r.asFile(path, r.inCommit(p.from, path), r.base, r.project), r.asFile(path, r.inCommit(p.to, path), r.sandbox, r.project)
		kept := r.Merged(from, to, r.file(state, path), merge.KeepTarget)
		start := r.Shared(kept, r.file(carried, path), r.file(r.sandbox.state, path))
		if start.Exists() && r.file(carried, path).Exists() {
			d.Set(file, start)
		}
	}
	return r.withoutAborted(r.withDelivered(d.Done().Hash, p))
}

// withDelivered adds to a starting state the changes of the last work commit, if the project has merged its branch, and
// as far as the sandbox still has those changes. They then no longer count as work.
func (r *repository) withDelivered(state tree.Hash, p position) tree.Hash {
	tip := r.options.Delivered
	if r.dir != "" || tip == "" || r.project.head() == r.base.head() || !r.canReadCommits() || !r.has(tip) || !r.isWorkCommit(tip) {
		return state
	}
	parent := r.commit(tip).parent()
	if parent != p.to && !slices.Contains(p.own, parent) || slices.Contains(p.own, tip) {
		return state
	}
	if !r.leadsTo(r.project.head(), tip) && r.firstMerged(p.to, []string{tip}, []string{r.project.head()}) < 0 {
		return state
	}
	all, _ := r.checkOutChanges(state, p.to, tip)
	d := r.EditState(state)
	for _, change := range r.changes(p.to, tip) {
		was := r.file(state, change.Path)
		shared := r.Shared(was, r.file(all, change.Path), r.file(r.sandbox.state, change.Path))
		d.Change(change.Path, was, shared)
	}
	return d.Done().Hash
}

// withoutAborted handles a merge or rebase that the user began, the sandbox finished, and the user then aborted. It
// gives the starting state the project's committed files, so that the abort does not count as a change of the user's
// that conflicts with the sandbox's result.
func (r *repository) withoutAborted(state tree.Hash) tree.Hash {
	ref := r.sandbox.checkedOut()
	if r.operation(r.base.dir) == "" || r.operation(r.project.dir) != "" || r.operation(r.sandbox.dir) != "" ||
		r.project.checkedOut() != ref || r.project.head() != r.base.at(ref) || r.sandbox.head() == r.project.head() || !r.canReadCommits() {
		return state
	}
	d := r.EditState(state)
	for _, change := range r.changes(r.project.head(), r.sandbox.head()) {
		if path := tree.Join(r.dir, change.Path); r.options.Covers(path) && !isSubmodule(change.Old) && !isSubmodule(change.New) {
			d.Set(path, r.asFile(change.Path, change.Old, r.project))
		}
	}
	return d.Done().Hash
}

// startCommit returns the commit against which the user's work is uncommitted: the base's, unless a restore has
// taken the sandbox to before the commits that were applied.
func (r *repository) startCommit() string {
	if at := r.position(); r.undoesApplies(at.divergence) {
		return at.ours
	}
	return r.base.head()
}

// AtHead moves the state that [Sides.Start] returned to the commits that the sandbox has checked out.
func (s *Sides) AtHead(start tree.Hash) tree.Hash {
	for _, r := range s.repositories {
		if at := r.position(); at.to != r.sandbox.head() && r.canReadCommits() {
			start, _ = r.checkOutChanges(start, at.to, r.sandbox.head())
		}
	}
	return start
}

// checkOutChanges makes in a state the changes between two commits, as git checkout does. Where the state has changes
// of its own in the same lines, the commit's lines win, and the path is listed.
func (r *repository) checkOutChanges(state tree.Hash, from, to string) (_ tree.Hash, conflicts []string) {
	if from == to {
		return state, nil
	}
	own := side{state: state}
	before, after := r.EditState(tree.Empty), r.EditState(tree.Empty)
	for _, d := range r.changes(from, to) {
		path := tree.Join(r.dir, d.Path)
		if !r.options.Covers(path) {
			continue
		}
		if old := r.asFile(d.Path, d.Old, own, r.base, r.project, r.sandbox); old.Exists() {
			before.Set(path, old)
		}
		if now := r.asFile(d.Path, d.New, r.sandbox, r.project, r.base); now.Exists() {
			after.Set(path, now)
		}
	}
	base, source := before.Done().Hash, after.Done().Hash
	if r.Err != nil {
		return state, nil
	}
	merged, err := merge.Trees(r.Ctx, r.Batch, base, source, state, merge.Options{OnConflict: merge.KeepSource})
	r.Fail(err)
	return merged.Root, merged.Conflicts
}
