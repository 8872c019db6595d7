package gitrepo

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
)

// A divergence says how the sandbox's version of a branch relates to the base's and the project's.
type divergence struct {
	was, ours string // where the branch last stood, and where the sandbox has it now

	own    []string // the sandbox's commits whose changes the project lacks, along first parents, oldest first
	shared string   // the parent of the first of own, or ours if own is empty
	// merged is set if the project has the changes up to shared in commits of its own, as after a squash.
	merged bool

	back    bool // the sandbox went back to an older commit
	rewrote bool // it replaced commits, as by a rebase or an amend
}

// lastShared returns the commit at which a branch stood when the sandbox last had the project's version.
func (r *repository) lastShared(ref string) string {
	was, ours := r.base.at(ref), r.sandbox.at(ref)
	// If a pull could not join the two versions, the base has the project's, and so does a ref below refs/project/.
	// What the two last shared is then their merge base.
	if was != "" && was == r.sandbox.refs[projectRefName(ref)] {
		return r.mergeBase(was, ours)
	}
	if was == r.project.at(ref) && r.leadsTo(ours, r.projectTip(ref)) && !r.leadsTo(ours, was) {
		return r.projectTip(ref)
	}
	return was
}

// diverge compares the sandbox's commit ours with was, where its branch last stood, and with the project's commits
// theirs. A commit that an apply has put on ref counts as the project's, even if the user has since taken it off.
func (r *repository) diverge(ref, was, ours string, theirs ...string) divergence {
	d := divergence{was: was, ours: ours, shared: ours}
	theirs = slices.DeleteFunc(slices.Compact(theirs), func(id string) bool { return id == "" })
	if ours == was || slices.Contains(theirs, ours) {
		return d
	}
	dropped := !r.leadsTo(ours, was)
	if d.back = dropped && r.leadsTo(was, ours); d.back {
		return d
	}
	if d.own = r.firstParents(ours, append(theirs, was)...); len(d.own) == 0 {
		return d
	}
	d.shared = r.commit(d.own[0]).parent()

	newest := slices.Clone(d.own)
	slices.Reverse(newest)
	start, tips := d.shared, newest[:min(len(newest), squashWindow)]
	if dropped {
		start, tips = was, newest[:1]
	}
	last := slices.IndexFunc(newest, func(id string) bool { return !dropped && slices.Contains(r.appliedRefs()[id], ref) })
	if last >= 0 {
		start, tips = newest[last], tips[:min(last, len(tips))]
	}
	if i := r.firstMerged(start, tips, theirs); i >= 0 {
		last = i
	}
	if i := slices.Index(newest, r.mergedDelivery(d.shared, theirs)); !dropped && i >= 0 && (last < 0 || i < last) {
		last = i
	}
	if d.merged = last >= 0; d.merged {
		d.shared, d.own = newest[last], d.own[len(d.own)-last:]
	}
	d.rewrote = dropped && !d.merged
	return d
}

// mergedDelivery is for the last apply to a branch. If one of heads has all of its changes since start, it returns the
// parent of its work commit, and otherwise "". That parent must be checked this way, because the work commit may have
// changed the same lines, and a squash of the two then does not show the parent's own.
func (r *repository) mergedDelivery(start string, heads []string) string {
	tip := r.options.Delivered
	if r.dir != "" || !r.has(tip) || slices.Contains(heads, tip) || r.firstMerged(start, []string{tip}, heads) < 0 {
		return ""
	}
	return r.commit(tip).parent()
}

// projectTip returns the project's version of a branch. A work commit at its tip is left out, since the sandbox's own
// commits of those changes will replace it.
func (r *repository) projectTip(ref string) string {
	tip := r.project.at(ref)
	if tip != "" && tip == r.options.Delivered && ref != r.project.checkedOut() && r.isWorkCommit(tip) && !r.isShared(tip, ref) {
		return r.commit(tip).parent()
	}
	return tip
}

// undoesApplies reports whether the sandbox is on an older commit because of a restore, and every commit that it went
// back over came to the project through an apply. Going back is then the sandbox's work, and may be applied.
func (r *repository) undoesApplies(d divergence) bool {
	if !d.back || slices.ContainsFunc(r.between(d.was, d.ours), func(id string) bool { return len(r.appliedRefs()[id]) == 0 }) {
		return false
	}
	root, base, err := r.options.Restored()
	r.Fail(err)
	restored := r.side(root).objects()
	return slices.Contains(r.side(base).objects(), d.was) && (d.ours == "" || slices.Contains(restored, d.ours))
}

// join returns a commit that has the work of both sides, given the project's commit onto. In onConflict, the source is
// the project and the target is the sandbox, as in a pull.
func (r *repository) join(d divergence, onto string, onConflict merge.Resolution) replayed {
	// Conflict markers must not go into a commit. So the commit gets the project's lines, and only the files show both.
	options := replayOptions{onConflict: onConflict, keepEmptied: onConflict == merge.Markers}
	if onConflict == merge.Markers {
		options.onConflict = merge.KeepSource
	}
	switch {
	case d.back && onto == d.was:
		return replayed{tip: d.ours}
	case len(d.own) == 0:
		return replayed{tip: onto}
	case !d.merged && (onto == d.was || r.leadsTo(d.ours, onto) && r.leadsTo(onto, d.was)):
		return replayed{tip: d.ours}
	case d.rewrote && r.leadsTo(onto, d.was):
		return r.replay(r.firstParents(onto, d.was), d.ours, options)
	}
	// In a replay of the sandbox's commits, the sandbox is the source.
	options.onConflict = map[merge.Resolution]merge.Resolution{merge.KeepSource: merge.KeepTarget, merge.KeepTarget: merge.KeepSource}[options.onConflict]
	if !d.merged && !d.rewrote && onto != "" && r.isPublished(d.own[0]) {
		return r.mergeCommits(d.ours, onto, options)
	}
	return r.replay(d.own, onto, options)
}

// A position says where the sandbox's HEAD is, compared with the base and the project.
type position struct {
	divergence
	place place
	// The base's files belong to the commit from. The sandbox's work starts at the commit to.
	from, to string
}

type place int

const (
	onProjectBranch place = iota // on the branch that the project has checked out, or had at the last pull
	onOtherCommit                // on another branch or commit of the project's, with no commit of its own
	onOwnBranch                  // on a branch that it started itself, beside the project's
	onUsersBranch                // on another branch of the user's, with commits
)

// position returns the result of locate, which is computed once.
func (r *repository) position() position {
	if r.placed == nil {
		p := r.locate()
		r.placed = &p
	}
	return *r.placed
}

// hasBaseFiles reports whether the sandbox has the base's version of every changed file.
func (r *repository) hasBaseFiles(changes []tree.Delta) bool {
	return !slices.ContainsFunc(changes, func(d tree.Delta) bool {
		return !r.file(r.sandbox.state, d.Path).Same(r.file(r.base.state, d.Path))
	})
}

// locate works out the position. It handles three cases in turn: HEAD has not moved; the sandbox is on the branch that
// the base or the project has checked out; and it is on any other branch or commit.
func (r *repository) locate() position {
	ref, head := r.sandbox.checkedOut(), r.sandbox.head()
	p := position{divergence: divergence{was: head, ours: head, shared: head}, from: r.base.head(), to: r.base.head()}
	switch {
	case ref == r.base.checkedOut() && head == r.base.head() || !r.canReadCommits():
		return p
	case ref == r.base.checkedOut():
		// A pull may have brought the files of commits that it could not join with the sandbox's.
		if was := r.lastShared(ref); was != p.from && r.hasBaseFiles(r.changes(was, p.from)) {
			p.from = was
		}
		fallthrough
	case ref == r.project.checkedOut() && ref != detached:
		was := r.lastShared(ref)
		p.divergence = r.diverge(ref, was, head, r.project.at(ref), r.project.head())
		p.to = p.shared
		// If the sandbox replaced or took back commits, that is part of its work, which thus starts where the branch
		// was. The same goes for a merge whose first parent is older than that.
		tookBack := len(p.own) == 0 && !p.merged && r.undoesApplies(r.diverge(ref, was, head, r.project.at(ref)))
		if p.rewrote || tookBack || len(p.own) > 0 && !p.merged && !r.leadsTo(p.shared, was) {
			p.to = cmp.Or(was, p.shared)
		}
		return p
	}

	if ref != detached && len(r.destinations(ref)) == 1 {
		if d := r.sideBranch(ref); len(d.own) > 0 {
			p.divergence, p.place, p.to = d, onUsersBranch, d.shared
			return p
		}
	}
	p.divergence = r.diverge("", "", head, r.project.head(), r.base.head())
	unknown := r.revList(head, r.project.objects(), "--first-parent")
	// A commit that the user has pushed counts as the user's, since replaying it would rewrite published history.
	unpushed := sync.OnceValue(func() []string {
		return r.revList(head, r.project.remotes(), "--first-parent", "-n", strconv.Itoa(len(p.own)))
	})
	users := slices.IndexFunc(p.own, func(id string) bool {
		return slices.Contains(unknown, id) || len(r.appliedRefs()[id]) > 0 && slices.Contains(unpushed(), id)
	})
	switch theirs := r.projectTip(ref); {
	case users < 0 && len(p.own) > 0 && len(r.appliedRefs()[head]) > 0: // It is on its own branch, all of which is pushed.
		p.place, p.own, p.shared = onUsersBranch, nil, head
	case users < 0:
		p.place, p.own, p.shared = onOtherCommit, nil, head
	case users > 0:
		p.place, p.shared, p.own = onUsersBranch, p.own[users-1], p.own[users:]
	case ref != detached && theirs != r.base.refs[ref] && !r.leadsTo(head, theirs):
		p.place = onUsersBranch // The user has added to the sandbox's branch.
	default:
		p.place = onOwnBranch
	}
	p.to = p.shared
	return p
}

// sideBranch returns the divergence of a branch that the project has not checked out, and may have merged.
func (r *repository) sideBranch(ref string) divergence {
	was := r.lastShared(ref)
	theirs := r.destinations(ref)
	if was == "" && r.project.refs[ref] == "" {
		theirs = append(theirs, r.base.head())
	}
	return r.diverge(ref, was, r.sandbox.at(ref), theirs...)
}

// destinations returns the project's commits in which the work on a branch may have ended up. For a branch of the
// user's that is only the branch itself: a backport must land there even though the main branch has the same changes.
func (r *repository) destinations(ref string) []string {
	if r.project.refs[ref] != "" && ref != detached && ref != r.project.checkedOut() {
		moves, err := r.options.Applied()
		r.Fail(err)
		madeByApply := slices.ContainsFunc(moves, func(m Move) bool { return m.Dir == r.dir && m.Ref == ref && m.Old == "" })
		if !madeByApply {
			return []string{r.projectTip(ref)}
		}
	}
	return []string{r.projectTip(ref), r.project.head()}
}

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
