package gitrepo

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/text"
)

// A Plan is git's part of an apply.
type Plan struct {
	Landings []Landing
	// LeftBehind lists the folders of the repositories in which the sandbox is on another branch or commit than the
	// project. Its commits land there, but its files are not applied.
	LeftBehind []string
	// Base and Project take the place of the base and the project in the merge of the files.
	Base, Project tree.Hash
	// Pull is set if the sandbox has to pull to be on the project's new commit.
	Pull  bool
	Notes []string

	baseRefs map[*repository]refs
}

// Plan decides which commits land, and whether the sandbox's files may be merged into the project's. Changed lists the
// selected changes since [Sides.Start] that the project lacks. If the apply cannot be done, the error is an [Obstacle].
func (s *Sides) Plan(changed []string, commits bool) (*Plan, error) {
	plan := &Plan{Base: s.options.Base, Project: s.options.Project, baseRefs: map[*repository]refs{}}
	for _, r := range s.repositories {
		within := func(path string) bool { return tree.Within(path, r.dir) }
		if slices.ContainsFunc(plan.LeftBehind, func(dir string) bool { return tree.Within(r.dir, dir) }) ||
			!slices.ContainsFunc(changed, within) && maps.Equal(r.sandbox.refs, r.base.refs) {
			continue
		}
		if obstacle := r.plan(plan, changed, commits); obstacle != nil && s.Err == nil {
			obstacle.Why = r.withLocation("%s", obstacle.Why)
			return nil, obstacle
		}
	}
	return plan, s.Err
}

// checkApplicable returns an obstacle if no work at all can go from the sandbox to the project.
func (r *repository) checkApplicable(commits bool) *Obstacle {
	if r.project.refs == nil {
		return &Obstacle{Why: "the project's folder no longer holds the git repository that the sandbox came from", Remedies: []Remedy{RemedyPull}}
	}
	if obstacle := r.checkNoOperation(); obstacle != nil {
		return obstacle
	}
	switch at, was := r.position(), r.base.head(); {
	case !r.canReadCommits():
		if commits && r.store != nil && !maps.Equal(r.sandbox.refs, r.base.refs) {
			return &Obstacle{Why: fmt.Sprint(r.failure), Remedies: []Remedy{RemedyNoCommits}}
		}
	case slices.Contains(r.fetched, was) && r.mergeBase(was, r.project.head()) == "" && len(r.appliedRefs()[was]) == 0:
		return &Obstacle{Why: "the project's folder now holds an unrelated repository, on " + r.project.where(), Remedies: []Remedy{RemedyPull}}
	case at.back && !r.undoesApplies(at.divergence):
		return &Obstacle{
			Why:      fmt.Sprintf("the sandbox went back to an older commit: it is on %s, and the project on %s", r.sandbox.where(), r.project.where()),
			Remedies: []Remedy{RemedyPull, RemedyBranch},
		}
	}
	return nil
}

// plan adds one repository to a plan. If the sandbox is where the project is, its commits and its files are applied. If
// it is elsewhere only commits can be, and the project's files change only as far as those move its checked-out branch.
func (r *repository) plan(plan *Plan, changed []string, commits bool) *Obstacle {
	if obstacle := r.checkApplicable(commits); obstacle != nil {
		return obstacle
	}
	if !r.canReadCommits() {
		if !errors.Is(r.failure, errNoGit) || !maps.Equal(r.sandbox.refs, r.base.refs) {
			plan.Notes = append(plan.Notes, r.withLocation("Only files are applied, with no regard to branches and commits: %v.", r.failure))
		}
		return nil
	}
	at := r.position()
	var landings []Landing
	if commits {
		var obstacle *Obstacle
		if landings, obstacle = r.landings(plan); obstacle != nil {
			return obstacle
		}
	}
	// The base takes the sandbox's version of each branch, as it does of each file.
	baseRefs, checkedOut := maps.Clone(r.base.refs), Landing{Move: Move{New: r.project.head()}, ours: r.project.head()}
	for _, l := range landings {
		baseRefs[l.Ref] = l.ours
		if l.CheckedOut {
			checkedOut = l
		}
	}
	plan.Landings, plan.baseRefs[r] = append(plan.Landings, landings...), baseRefs

	if r.filesBelongInProject(checkedOut.ours, commits) {
		plan.Base = r.start(plan.Base)
		head := at.to
		if checkedOut.CheckedOut || r.sandbox.head() == r.project.head() {
			head = r.sandbox.head()
		}
		// The base's HEAD must name the commit that its files are now of.
		if checkedOut.CheckedOut || head != baseRefs.head() && at.from == r.base.head() {
			baseRefs["HEAD"] = r.project.refs["HEAD"]
			baseRefs.set(r.project.checkedOut(), head)
		}
		plan.Pull = plan.Pull || commits && r.onSameBranch() && r.sandbox.head() != checkedOut.New && r.sandbox.head() != r.base.head()
		return nil
	}

	if obstacle := r.checkOnlyCommits(changed, commits, len(landings) > 0); obstacle != nil {
		if checkedOut.CheckedOut { // A pull would not switch the sandbox to that branch.
			obstacle.Why += "; the sandbox also has commits for the project's branch"
			obstacle.GitRemedy, obstacle.Remedies = "switch to that branch in the sandbox", []Remedy{RemedyBranch}
		}
		return obstacle
	}
	plan.LeftBehind = append(plan.LeftBehind, r.dir)
	before := plan.Base
	var conflicts []string
	plan.Base, conflicts = r.checkOutChanges(before, r.base.head(), baseRefs.head())
	if checkedOut.CheckedOut && r.base.checkedOut() == checkedOut.Ref {
		// The commits may hold lines that were uncommitted in the project, and that the user has changed since. Only a
		// merge through the base sees that.
		merged, err := merge.Trees(r.Ctx, r.Batch, before, plan.Base, plan.Project, merge.Options{})
		r.Fail(err)
		plan.Project, conflicts = merged.Root, append(conflicts, merged.Conflicts...)
	} else {
		plan.Project, conflicts = r.checkOutChanges(plan.Project, r.project.head(), checkedOut.New)
	}
	if checkedOut.CheckedOut && (len(conflicts) > 0 || r.usesFilters(r.changes(checkedOut.Old, checkedOut.New))) {
		return &Obstacle{
			Why: fmt.Sprintf("the commits for the branch %s, which the project has checked out, need their files, and the sandbox is on %s",
				checkedOut.Branch(), r.sandbox.where()),
			GitRemedy: "switch to that branch in the sandbox",
		}
	}
	return nil
}

// onSameBranch reports whether both sides are on the same branch, or are both detached on the same line of commits.
func (r *repository) onSameBranch() bool {
	if r.sandbox.checkedOut() != r.project.checkedOut() {
		return false
	}
	at := r.position()
	return r.project.checkedOut() != detached || at.place == onProjectBranch && r.leadsTo(r.project.head(), at.was)
}

// filesBelongInProject reports whether the sandbox's files may be merged into the project's working tree, once that is
// on the commit head.
func (r *repository) filesBelongInProject(head string, commits bool) bool {
	switch {
	case r.onSameBranch(), r.sandbox.head() == head:
		return true
	case commits:
		return false
	default:
		return r.position().to == r.project.head() || r.branchedFromProject()
	}
}

// branchedFromProject reports whether the sandbox made its branch on the one that the project is still on.
func (r *repository) branchedFromProject() bool {
	at := r.position()
	return at.place == onOwnBranch && r.project.checkedOut() == r.base.checkedOut() && r.leadsTo(r.project.head(), at.to)
}

// checkNoOperation returns an obstacle if either side is in the middle of a merge, a rebase or the like.
func (r *repository) checkNoOperation() *Obstacle {
	if op := r.operation(r.project.dir); op != "" {
		return &Obstacle{
			Why:       fmt.Sprintf("the project is in the middle of a %s, whose abort would take the work away; the sandbox is on %s", op, r.sandbox.where()),
			GitRemedy: "wait until the " + op + " in the project is finished or aborted", Remedies: []Remedy{RemedyBranch},
		}
	}
	op := r.operation(r.sandbox.dir)
	if op == "" {
		return nil
	}
	obstacle := &Obstacle{Why: fmt.Sprintf("the sandbox is in the middle of a %s; the project is on %s", op, r.project.where())}
	if r.ownOperation(r.base.dir, r.sandbox.dir) == "" {
		obstacle.Remedies = []Remedy{RemedyPull}
	} else {
		obstacle.GitRemedy = "finish or abort the " + op + " in the sandbox"
	}
	return obstacle
}

// checkOnlyCommits is for a sandbox that is on another branch or commit than the project. It returns an obstacle unless
// all of the sandbox's work is commits on branches.
func (r *repository) checkOnlyCommits(changed []string, commits, lands bool) *Obstacle {
	at := r.position()
	isUncommitted := r.Uncommitted(r.Start())
	uncommitted := slices.DeleteFunc(slices.Clone(changed), func(path string) bool {
		return !tree.Within(path, r.dir) || at.to != r.sandbox.head() && !isUncommitted(path)
	})
	onNoBranch := r.sandbox.checkedOut() == detached && len(at.own) > 0
	switchedCommit := at.place == onOtherCommit && r.sandbox.head() != r.base.head() && !at.merged && !lands && len(r.appliedRefs()[r.sandbox.head()]) == 0
	if len(uncommitted) == 0 && !onNoBranch && !switchedCommit && (commits || len(at.own) == 0) {
		return nil
	}
	obstacle := &Obstacle{
		Why:      fmt.Sprintf("the sandbox is on %s, and the project on %s", r.sandbox.where(), r.project.where()),
		Remedies: []Remedy{RemedyPull, RemedyBranch},
	}
	if len(uncommitted) > 0 {
		obstacle.Why += ", so the uncommitted changes in " + text.Some(uncommitted, pathsNamed) + " have no place there"
	}
	if at.place == onProjectBranch && len(at.own) > 0 && commits && !onNoBranch {
		obstacle.GitRemedy = "commit them in the sandbox, so that they land on its branch"
	}
	// A pull leaves the sandbox on a branch that it chose and committed to.
	if at.place == onOwnBranch || at.place == onUsersBranch || at.rewrote {
		obstacle.Remedies = []Remedy{RemedyBranch}
		switch {
		case onNoBranch:
			obstacle.GitRemedy = "put the sandbox's commits on a branch there, with git switch -c"
		case commits:
			obstacle.GitRemedy = "commit them in the sandbox, so that they land on its branch"
		}
		if r.branchedFromProject() {
			obstacle.Remedies = append(obstacle.Remedies, RemedyNoCommits)
		}
	}
	return obstacle
}

// NewBase takes the base that the merge of the files gave, and updates its git folders to the refs that the plan lands.
// It also returns the git folders that it changed.
func (s *Sides) NewBase(plan *Plan, base tree.Hash) (_ tree.Hash, gitDirs []string, _ error) {
	root := s.EditState(base)
	for _, r := range s.repositories {
		now, planned := plan.baseRefs[r]
		if !planned || maps.Equal(now, r.base.refs) {
			continue
		}
		d := s.Edit(r.base.dir)
		objects := s.withObjects(s.At(r.base.dir, "objects"), s.At(r.sandbox.dir, "objects"))
		d.Set("objects", objects)
		s.writeRefs(d, r.base.refs, now)
		switch now.head() {
		case r.base.head():
		case r.sandbox.head():
			d.Set("index", s.At(r.sandbox.dir, "index"))
		default:
			d.Set("index", r.indexAt(now.head(), true))
		}
		root.Set(r.gitDir, d.Done())
		gitDirs = append(gitDirs, r.gitDir)
	}
	return root.Done().Hash, gitDirs, s.Err
}
