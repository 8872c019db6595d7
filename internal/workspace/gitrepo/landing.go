package gitrepo

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/treeedit"
)

// maxLandings bounds the branches of one repository that an apply looks at.
const maxLandings = 100

// A Landing is what an apply does to one branch of the project. It is valid until its [Sides] are closed.
type Landing struct {
	Move
	Commits  []Commit // that it gains, newest first
	Lost     []Commit // that it loses, which rewrites its history
	Replaces bool     // it loses a work commit that no other ref leads to
	Replayed bool     // the commits were made again, on top of the project's newer ones

	// Changes go from the branch's files to those that it will have, and Objects holds their content.
	// Paths are those that any of the commits touches. All paths start at the project's root.
	Changes []tree.Delta
	Objects tree.Objects
	Files   tree.Hash // the files of the new tip, relative to the repository's folder
	Paths   []string
	// Deleted lists the files that the branch loses to a commit of the sandbox's own, other than a merge.
	Deleted []string
	// NoContent lists the LFS files whose content the sandbox lacks.
	NoContent []string
	// Digest identifies the commits, for comparing two plans.
	Digest string

	repository *repository
	ours       string      // the sandbox's own tip
	lfsContent []tree.Hash // LFS content
	stagedLost []string    // paths at which the project's index is unmerged, or has work that is in no file
	staged     []string    // blobs that only the index needs
}

// Makes reports whether a change between blobs in this landing is the same as a change between stored files.
func (l Landing) Makes(change, files tree.Delta) bool {
	r, path := l.repository, strings.TrimPrefix(change.Path[len(l.Dir):], "/")
	return r.isCheckoutOf(r.project, path, treeedit.Leaf(files.Old), change.Old) && r.isCheckoutOf(r.sandbox, path, treeedit.Leaf(files.New), change.New)
}

// landings returns a landing for each branch that the sandbox moved, with the project's checked-out branch last. If a
// branch that either side has checked out cannot land, that stops the apply. Any other such branch stays in the
// sandbox, with a note.
func (r *repository) landings(plan *Plan) (landings []Landing, _ *Obstacle) {
	names := slices.DeleteFunc(r.sandbox.branches(), func(ref string) bool {
		return ref == r.project.checkedOut() || r.sandbox.refs[ref] == r.base.refs[ref] || !utf8.ValidString(ref)
	})
	names = names[:min(len(names), maxLandings)]
	if ref := r.project.checkedOut(); ref != detached || r.sandbox.checkedOut() == detached && r.base.checkedOut() == detached {
		names = append(names, ref)
	}
	for _, ref := range names {
		tip, d, obstacle := r.tipFor(ref)
		if obstacle == nil && (tip == "" || tip == r.project.at(ref)) {
			continue
		}
		if obstacle == nil && ref != r.project.checkedOut() {
			if why := r.whyNotSet(ref); why != "" {
				obstacle = &Obstacle{Why: why, Remedies: []Remedy{RemedyBranch}}
			}
		}
		switch {
		case obstacle == nil:
			l := r.landing(ref, tip)
			l.ours, l.Replayed = d.ours, tip != d.ours && r.commit(tip).parent() != d.ours
			if l.Replayed {
				l.Brought = append(l.Brought, d.own[max(0, len(d.own)-historyWindow):]...)
			}
			if len(l.stagedLost) > 0 {
				return nil, &Obstacle{
					Why:       "the project's index has unmerged entries, or staged lines that are in no file, where the commits change " + text.Some(l.stagedLost, pathsNamed),
					GitRemedy: "commit, unstage or settle those in the project", Remedies: []Remedy{RemedyNoCommits, RemedyBranch},
				}
			}
			landings = append(landings, l)
		case ref == r.sandbox.checkedOut():
			return nil, obstacle
		case ref == r.project.checkedOut():
			return nil, &Obstacle{Why: obstacle.Why, Paths: obstacle.Paths, GitRemedy: "switch to that branch in the sandbox", Remedies: []Remedy{RemedyBranch}}
		default:
			plan.Notes = append(plan.Notes, r.withLocation("The branch %s stays in the sandbox: %s.", branchName(ref), obstacle.Why))
		}
	}
	return landings, nil
}

// tipFor returns the commit that a branch of the project should move to, or "" if it need not move.
func (r *repository) tipFor(ref string) (tip string, d divergence, _ *Obstacle) {
	was, theirs, ours := r.lastShared(ref), r.projectTip(ref), r.sandbox.at(ref)
	if ours == "" || ours == was || ours == theirs {
		return "", d, nil
	}
	if ref != r.project.checkedOut() {
		if d = r.sideBranch(ref); len(d.own) == 0 && (!d.back || theirs == "") {
			return "", d, nil
		}
		if theirs == "" {
			if len(r.between(ours, r.project.objects()...)) == 0 {
				return "", d, nil
			}
			return r.withoutMerged(d, ours), d, nil
		}
	}
	name := branchName(ref)
	switch d = r.diverge(ref, was, ours, theirs); {
	case d.back && !r.undoesApplies(d):
		obstacle := &Obstacle{Why: "the sandbox took the branch " + name + " back to an older commit", Remedies: []Remedy{RemedyPull, RemedyBranch}}
		if ref != r.project.checkedOut() && theirs == was { // A pull leaves that branch as it is.
			obstacle.GitRemedy, obstacle.Remedies = "bring it forward in the sandbox, with git merge "+short(theirs), []Remedy{RemedyBranch}
		}
		return "", d, obstacle
	case len(d.own) == 0 && !d.back:
		return "", d, nil
	case d.rewrote && theirs != was:
		return "", d, &Obstacle{
			Why:      fmt.Sprintf("the sandbox rewrote the history of the branch %s, which the project has since moved to %s", name, short(theirs)),
			Remedies: []Remedy{RemedyPull, RemedyBranch},
		}
	case d.rewrote && r.mergeBase(was, ours) == "" && r.firstAuthor(was) != r.firstAuthor(ours):
		return "", d, &Obstacle{Why: "the sandbox's branch " + name + " has no commit in common with the project's", Remedies: []Remedy{RemedyNoCommits, RemedyBranch}}
	}
	joined := r.join(d, theirs, merge.Fail)
	if len(joined.conflicts) > 0 {
		return "", d, &Obstacle{
			Why:   fmt.Sprintf("the sandbox's commits on the branch %s conflict with the project's newer ones", name),
			Paths: joined.conflicts, Remedies: []Remedy{RemedyMarkers, RemedyBranch},
		}
	}
	return joined.tip, d, nil
}

// firstAuthor returns who wrote a history's first commit, and when. An amend keeps that.
func (r *repository) firstAuthor(tip string) string {
	return r.commit(strings.Join(r.revList(tip, nil, "--first-parent", "--max-parents=0"), "")).author
}

// withoutMerged replays tip, which is d.ours or follows it, without the commits whose changes the project has merged. A
// new branch then does not repeat the previous task. If that conflicts, it returns tip.
func (r *repository) withoutMerged(d divergence, tip string) string {
	if !d.merged {
		return tip
	}
	if again := r.replay(r.firstParents(tip, d.shared), r.project.head(), replayOptions{}); len(again.conflicts) == 0 {
		return again.tip
	}
	return tip
}

// whyNotSet returns the reason why a branch that is not checked out in the project's folder cannot be set, or "" if it
// can.
func (r *repository) whyNotSet(ref string) string {
	name := branchName(ref)
	if !r.isBranchName(name) {
		return fmt.Sprintf("git does not take %q as a branch's name", name)
	}
	if other := r.project.inTheWay(ref); other != "" {
		return fmt.Sprintf("git cannot have a branch %s beside the project's %s", name, branchName(other))
	}
	if r.project.refs[ref] == "" {
		return ""
	}
	used, err := inUse(r.Ctx, r.store.git, ref)
	r.Fail(err)
	if used {
		return "the user has the branch " + name + " checked out, or is rebasing it"
	}
	return ""
}

func (r *repository) isBranchName(name string) bool {
	if name == "" || name == "HEAD" || name == "@" || name[0] == '-' {
		return false
	}
	_, err := r.store.git.run(r.Ctx, "check-ref-format", branches+name)
	return err == nil
}

// landing describes the move of a ref of the project to tip.
func (r *repository) landing(ref, tip string) Landing {
	old := r.project.at(ref)
	l := Landing{
		Move:    Move{Dir: r.dir, GitDir: r.gitDir, Ref: ref, Old: old, New: tip, CheckedOut: ref == r.project.checkedOut(), Reason: reflogPrefix + "of commits"},
		Objects: r.store, Files: r.commit(tip).files, Digest: old + " " + tip, repository: r,
	}
	if !l.CheckedOut && (old == "" || r.isOwnBranch(ref)) {
		l.Reason = r.ownerMark()
	}
	unknown := r.between(tip, r.project.objects()...)
	gained := r.between(tip, cmp.Or(old, r.project.head()))
	l.Brought = gained
	if !l.CheckedOut && len(unknown) > 0 {
		l.Brought = unknown // The others are the user's, from another branch.
	}
	if old == "" && len(unknown) > 0 {
		gained = unknown
	}
	if !r.leadsTo(tip, old) {
		l.Dropped = r.between(old, tip)
	}
	l.Commits, l.Lost = r.describe(gained...), r.describe(l.Dropped...)
	if len(l.Dropped) > 0 && !l.CheckedOut && r.isWorkCommit(old) && !r.isShared(old, ref) {
		l.Lost, l.Replaces = l.Lost[1:], true
	}

	since := cmp.Or(old, r.mergeBase(r.project.head(), tip))
	changes := r.changes(since, tip)
	if l.CheckedOut {
		l.Index, l.staged, l.stagedLost = r.indexChanges(changes)
	}
	for _, d := range changes {
		l.Changes = append(l.Changes, tree.Delta{Path: tree.Join(r.dir, d.Path), Old: d.Old, New: d.New})
	}
	net, deleted := changes, map[string]bool{}
	for _, id := range unknown {
		for _, d := range r.changes(r.commit(id).parent(), id) {
			changes = append(changes, d)
			if !d.New.Exists() && len(r.commit(id).parents) == 1 {
				deleted[d.Path] = true
			}
		}
	}
	for _, d := range net {
		if !d.New.Exists() && deleted[d.Path] {
			l.Deleted = append(l.Deleted, tree.Join(r.dir, d.Path))
		}
	}
	for _, d := range changes {
		if d.New.Exists() {
			l.Paths = append(l.Paths, tree.Join(r.dir, d.Path))
			r.addLFSContent(&l, d)
		}
	}
	slices.Sort(l.Paths)
	slices.Sort(l.NoContent)
	l.Paths, l.NoContent = slices.Compact(l.Paths), slices.Compact(l.NoContent)
	return l
}

// addLFSContent notes the content that a landing must copy for a blob, if that is an LFS pointer.
func (r *repository) addLFSContent(l *Landing, d tree.Delta) {
	content, ok := r.lfsContent(d.New)
	if !ok || slices.Contains(l.lfsContent, content) || r.At(r.project.dir, lfsPath(content)).Exists() {
		return
	}
	_, stored, err := r.blobs.HasBlob(r.Ctx, content)
	r.Fail(err)
	if stored {
		l.lfsContent = append(l.lfsContent, content)
	} else {
		l.NoContent = append(l.NoContent, tree.Join(r.dir, d.Path))
	}
}
