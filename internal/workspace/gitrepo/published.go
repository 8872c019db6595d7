package gitrepo

import (
	"fmt"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
)

// isPublished reports whether the sandbox has fetched a commit from a remote, or pushed it to one.
func (r *repository) isPublished(id string) bool {
	tips := r.sandbox.remotes()
	// A remote-tracking branch may be broken, and then only does not count.
	_ = r.fetch(tips, true)
	missing, err := r.store.missing(r.Ctx, tips)
	r.Fail(err)
	tips = slices.DeleteFunc(tips, func(tip string) bool { return slices.Contains(missing, tip) })
	return len(tips) > 0 && len(r.revList(id, tips, "-n", "1")) == 0
}

// mergeCommits joins the sandbox's commit ours and the project's as git merge does, for commits that must keep their
// ids. As in a replay, the sandbox is the source, and the same input gives the same commit.
func (r *repository) mergeCommits(ours, theirs string, options replayOptions) replayed {
	if r.leadsTo(ours, theirs) {
		return replayed{tip: ours}
	}
	since := r.mergeBase(ours, theirs)
	r.changes(since, ours) // This fails if the commits change too many paths.
	base, source, target := r.commit(since), r.commit(ours), r.commit(theirs)
	result := replayed{tip: theirs}
	if r.Err != nil {
		return result
	}
	merged, err := merge.Trees(r.Ctx, r.store, base.files, source.files, target.files, merge.Options{OnConflict: options.onConflict, Movable: func(tree.Delta) bool { return true }})
	r.Fail(err)
	for _, path := range merged.Conflicts {
		result.conflicts = append(result.conflicts, tree.Join(r.dir, path))
	}
	if r.Err != nil || options.onConflict == merge.Fail && len(merged.Conflicts) > 0 {
		return result
	}
	// The project's commit is the user's, while the sandbox's may be anybody's.
	made := commit{files: merged.Root, author: target.committer, committer: target.committer, message: fmt.Sprintf("Merge commit '%s'\n", short(theirs))}
	result.tip, result.marked = r.recommit(made, ours, []string{theirs}), options.keepEmptied && len(result.conflicts) > 0
	return result
}

// keepFetched keeps each remote-tracking branch that both sides have moved as the sandbox has it, unless the project's
// has gone further. A pull then never makes the sandbox forget a fetch or a push.
func (r *repository) keepFetched(a *pulledRefs) {
	for name, ours := range r.sandbox.refs {
		was, theirs := r.base.refs[name], r.project.refs[name]
		bothMoved := ours != was && theirs != was && ours != theirs && isObjectName(ours) && isObjectName(theirs)
		if strings.HasPrefix(name, "refs/remotes/") && bothMoved && (!r.has(ours) || !r.has(theirs) || !r.leadsTo(theirs, ours)) {
			a.refs[name] = ours
		}
	}
}
