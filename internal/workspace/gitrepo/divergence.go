package gitrepo

import (
	"cmp"
	"slices"
	"strconv"
	"sync"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
)

// A divergence says how the sandbox's version of a branch stands to the base's and the project's.
type divergence struct {
	was, ours string

	own    []string // the sandbox's commits whose changes the project lacks: first parents, oldest first
	shared string   // the commit before them, or ours if there are none
	// merged is set if the project has the changes up to shared, but not the commits.
	merged bool

	back    bool // the sandbox went back to an older commit
	rewrote bool // it replaced commits, as by a rebase or an amend
}

// lastShared returns the commit at which a branch stood when the sandbox last had the project's version.
func (r *repository) lastShared(ref string) string {
	was, ours := r.base.at(ref), r.sandbox.at(ref)
	// A pull that could not join the two versions has put the project's in the base, and beside the sandbox's.
	if was != "" && was == r.sandbox.refs[projectRefName(ref)] {
		return r.mergeBase(was, ours)
	}
	if was == r.project.at(ref) && r.leadsTo(ours, r.projectTip(ref)) && !r.leadsTo(ours, was) {
		return r.projectTip(ref)
	}
	return was
}

// diverge compares a commit of the sandbox's with where its branch was, and with commits of the project.
// What an apply has put on ref counts as the project's, even if the user has since taken it off.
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

// mergedDelivery returns the commit that the last delivery's uncommitted changes were put on, if one of the heads
// has all of that delivery since start. A squash of the two need not hold the commit's own lines. It is "" if not.
func (r *repository) mergedDelivery(start string, heads []string) string {
	tip := r.options.Delivered
	if r.dir != "" || !r.has(tip) || slices.Contains(heads, tip) || r.firstMerged(start, []string{tip}, heads) < 0 {
		return ""
	}
	return r.commit(tip).parent()
}

// projectTip returns the project's version of a branch, without the commit that stands for the sandbox's uncommitted
// changes there. The sandbox's own commits of those changes take its place.
func (r *repository) projectTip(ref string) string {
	tip := r.project.at(ref)
	if tip != "" && tip == r.options.Delivered && ref != r.project.checkedOut() && r.isWorkCommit(tip) && !r.isShared(tip, ref) {
		return r.commit(tip).parent()
	}
	return tip
}

// undoesApplies reports whether a restore took the sandbox back, over nothing but what applies brought.
func (r *repository) undoesApplies(d divergence) bool {
	if !d.back || slices.ContainsFunc(r.between(d.was, d.ours), func(id string) bool { return len(r.appliedRefs()[id]) == 0 }) {
		return false
	}
	root, base, err := r.options.Restored()
	r.Fail(err)
	restored := r.side(root).objects()
	return slices.Contains(r.side(base).objects(), d.was) && (d.ours == "" || slices.Contains(restored, d.ours))
}

// join returns the commit that has the work of both sides, where the project's is at onto.
// Its source is the project and its target the sandbox, as in a pull.
func (r *repository) join(d divergence, onto string, onConflict merge.Resolution) replayed {
	// Markers cannot go in a commit. It gets the project's lines, and the files show both.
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
	return r.replay(d.own, onto, options)
}

// A position says where the sandbox's HEAD is.
type position struct {
	divergence
	place place
	// The base's files are those of the commit from, and the sandbox's work starts at the commit to.
	from, to string
}

type place int

const (
	onProjectBranch place = iota // on the branch that the project has checked out, or had at the last pull
	onOtherCommit                // on another branch or commit of the project's, with no commit of its own
	onOwnBranch                  // on commits that are all its own, beside the project's branch
	onUsersBranch                // on another branch of the user's, with commits
)

func (r *repository) position() position {
	if r.placed == nil {
		p := r.locate()
		r.placed = &p
	}
	return *r.placed
}

func (r *repository) hasBaseFiles(changes []tree.Delta) bool {
	return !slices.ContainsFunc(changes, func(d tree.Delta) bool {
		return !r.file(r.sandbox.state, d.Path).Same(r.file(r.base.state, d.Path))
	})
}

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
		// Where the sandbox replaced or took back commits, that is its work. So is a merge whose first parent is older.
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
	// What the user has pushed is theirs, since to replay it would rewrite published history.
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

// sideBranch is the divergence of a branch that the project has not checked out, and may have merged.
func (r *repository) sideBranch(ref string) divergence {
	was := r.lastShared(ref)
	theirs := r.destinations(ref)
	if was == "" && r.project.refs[ref] == "" {
		theirs = append(theirs, r.base.head())
	}
	return r.diverge(ref, was, r.sandbox.at(ref), theirs...)
}

// destinations returns the project's commits in which the work on a branch may have ended up. That on a branch of
// the user's is meant for that branch, whatever another has, as with a backport.
func (r *repository) destinations(ref string) []string {
	if r.project.refs[ref] != "" && ref != detached && ref != r.project.checkedOut() && !r.madeByApply(ref) {
		return []string{r.projectTip(ref)}
	}
	return []string{r.projectTip(ref), r.project.head()}
}

func (r *repository) madeByApply(ref string) bool {
	moves, err := r.options.Applied()
	r.Fail(err)
	return slices.ContainsFunc(moves, func(m Move) bool { return m.Dir == r.dir && m.Ref == ref && m.Old == "" })
}
