package gitrepo

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/text"
)

// maxLandings bounds the branches of one repository that an apply looks at.
const maxLandings = 100

// A Landing is what an apply does to one branch of the project. It is valid until its [Sides] are closed.
type Landing struct {
	Move
	Commits  []Commit // that it gains, newest first
	Lost     []Commit // that it loses, which rewrites its history
	Replaces bool     // it loses a commit of the sandbox's uncommitted changes, which no other ref leads to
	Replayed bool     // the commits were made again, on top of the project's newer ones

	// Changes go from the branch's files to those that it will have, and Objects holds their content.
	// Paths are those that any of the commits touches. All paths start at the project's root.
	Changes []tree.Delta
	Objects merge.Objects
	Files   tree.Hash // the tip's, which start at the repository's folder
	Paths   []string
	// NoContent lists the LFS files whose content the sandbox lacks.
	NoContent []string
	// Digest is the same for the same commits.
	Digest string

	repository *repository
	ours       string      // the sandbox's own tip
	large      []tree.Hash // LFS content
	stagedLost []string    // paths at which the index has work that is in no file, or unmerged entries
	staged     []string    // blobs that only the index needs
}

// Makes reports whether one of the landing's changes is the same as a change between stored files.
func (l Landing) Makes(change, files tree.Delta) bool {
	r, path := l.repository, strings.TrimPrefix(change.Path[len(l.Dir):], "/")
	return r.holds(r.project, path, leaf(files.Old), change.Old) && r.holds(r.sandbox, path, leaf(files.New), change.New)
}

// Branch returns the branch's name as one types it, or HEAD.
func (m Move) Branch() string { return branchName(m.Ref) }

// A Plan is git's part of an apply.
type Plan struct {
	Landings []Landing
	// Alone lists the folders of the repositories in which the sandbox is not where the project is. The
	// sandbox's files there stay behind.
	Alone []string
	// Base and Project are the states to merge the sandbox's other files with.
	Base, Project tree.Hash
	// Pull is set if the sandbox has to pull to be on the project's new commit.
	Pull  bool
	Notes []string

	baseRefs map[*repository]refs
}

// Plan decides which commits land, and whether the sandbox's files may. Changed lists its changes since
// [Sides.Start] that the apply is about, and the project lacks. What stands in the way is an [Obstacle].
func (s *Sides) Plan(changed []string, commits bool) (*Plan, error) {
	plan := &Plan{Base: s.options.Base, Project: s.options.Project, baseRefs: map[*repository]refs{}}
	for _, r := range s.repositories {
		within := func(path string) bool { return tree.Within(path, r.dir) }
		if slices.ContainsFunc(plan.Alone, func(dir string) bool { return tree.Within(r.dir, dir) }) ||
			!slices.ContainsFunc(changed, within) && maps.Equal(r.sandbox.refs, r.base.refs) {
			continue
		}
		if obstacle := r.plan(plan, changed, commits); obstacle != nil && s.err == nil {
			obstacle.Why = r.sentence("%s", obstacle.Why)
			return nil, obstacle
		}
	}
	return plan, s.err
}

// unfit is the obstacle where no work at all can go from the sandbox to the project.
func (r *repository) unfit(commits bool) *Obstacle {
	if r.project.refs == nil {
		return &Obstacle{Why: "the project's folder no longer holds the git repository that the sandbox came from", Ways: []Way{WayPull}}
	}
	if obstacle := r.busy(); obstacle != nil {
		return obstacle
	}
	switch at, was := r.position(), r.base.head(); {
	case !r.hasHistory():
		if commits && r.store != nil && !maps.Equal(r.sandbox.refs, r.base.refs) {
			return &Obstacle{Why: fmt.Sprint(r.failure), Ways: []Way{WayNoCommits}}
		}
	case slices.Contains(r.fetched, was) && r.mergeBase(was, r.project.head()) == "" && len(r.brought()[was]) == 0:
		return &Obstacle{Why: "the project's folder now holds an unrelated repository, on " + r.project.where(), Ways: []Way{WayPull}}
	case at.back && !r.takesBack(at.divergence):
		return &Obstacle{
			Why:  fmt.Sprintf("the sandbox went back to an older commit: it is on %s, and the project on %s", r.sandbox.where(), r.project.where()),
			Ways: []Way{WayPull, WayBranch},
		}
	}
	return nil
}

func (r *repository) plan(plan *Plan, changed []string, commits bool) *Obstacle {
	if obstacle := r.unfit(commits); obstacle != nil {
		return obstacle
	}
	if !r.hasHistory() {
		if !errors.Is(r.failure, errNoGit) || !maps.Equal(r.sandbox.refs, r.base.refs) {
			plan.Notes = append(plan.Notes, r.sentence("Only files are applied, with no regard to branches and commits: %v.", r.failure))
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

	if r.together(checkedOut.ours, commits) {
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

	if obstacle := r.elsewhere(changed, commits, len(landings) > 0); obstacle != nil {
		if checkedOut.CheckedOut { // No pull takes the sandbox there.
			obstacle.Why += "; the sandbox also has commits for the project's branch"
			obstacle.Git, obstacle.Ways = "switch to that branch in the sandbox", []Way{WayBranch}
		}
		return obstacle
	}
	plan.Alone = append(plan.Alone, r.dir)
	before := plan.Base
	var conflicts []string
	plan.Base, conflicts = r.carry(before, r.base.head(), baseRefs.head())
	if checkedOut.CheckedOut && r.base.checkedOut() == checkedOut.Ref {
		// The commits may hold uncommitted lines that the user has since changed, which only the base can tell.
		merged, err := merge.Trees(r.ctx, r.batch, before, plan.Base, plan.Project, merge.Options{})
		r.fail(err)
		plan.Project, conflicts = merged.Root, append(conflicts, merged.Conflicts...)
	} else {
		plan.Project, conflicts = r.carry(plan.Project, r.project.head(), checkedOut.New)
	}
	if checkedOut.CheckedOut && (len(conflicts) > 0 || r.converts(r.changes(checkedOut.Old, checkedOut.New))) {
		return &Obstacle{
			Why: fmt.Sprintf("the commits for the branch %s, which the project has checked out, need their files, and the sandbox is on %s",
				checkedOut.Branch(), r.sandbox.where()),
			Git: "switch to that branch in the sandbox",
		}
	}
	return nil
}

// onSameBranch reports whether both sides are on one branch, or both on none and on one line of commits.
func (r *repository) onSameBranch() bool {
	if r.sandbox.checkedOut() != r.project.checkedOut() {
		return false
	}
	at := r.position()
	return r.project.checkedOut() != detached || at.place == following && r.leadsTo(r.project.head(), at.was)
}

// together reports whether the sandbox's files belong in the project's working tree, once that is on the commit head.
func (r *repository) together(head string, commits bool) bool {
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
	return at.place == ownBranch && r.project.checkedOut() == r.base.checkedOut() && r.leadsTo(r.project.head(), at.to)
}

// busy is the obstacle of a merge, a rebase or the like that either side has not finished.
func (r *repository) busy() *Obstacle {
	if op := r.operation(r.project.dir); op != "" {
		return &Obstacle{
			Why: fmt.Sprintf("the project is in the middle of a %s, whose abort would take the work away; the sandbox is on %s", op, r.sandbox.where()),
			Git: "wait until the " + op + " in the project is finished or aborted", Ways: []Way{WayBranch},
		}
	}
	op := r.operation(r.sandbox.dir)
	if op == "" {
		return nil
	}
	obstacle := &Obstacle{Why: fmt.Sprintf("the sandbox is in the middle of a %s; the project is on %s", op, r.project.where())}
	if r.ownOperation(r.base.dir, r.sandbox.dir) == "" {
		obstacle.Ways = []Way{WayPull}
	} else {
		obstacle.Git = "finish or abort the " + op + " in the sandbox"
	}
	return obstacle
}

// elsewhere is the obstacle where the two sides are on different branches and commits, unless the sandbox has
// only commits to give.
func (r *repository) elsewhere(changed []string, commits, lands bool) *Obstacle {
	at := r.position()
	isUncommitted := r.Uncommitted(r.Start())
	uncommitted := slices.DeleteFunc(slices.Clone(changed), func(path string) bool {
		return !tree.Within(path, r.dir) || at.to != r.sandbox.head() && !isUncommitted(path)
	})
	onNoBranch := r.sandbox.checkedOut() == detached && len(at.own) > 0
	wandered := at.place == visiting && r.sandbox.head() != r.base.head() && !at.merged && !lands && len(r.brought()[r.sandbox.head()]) == 0
	if len(uncommitted) == 0 && !onNoBranch && !wandered && (commits || len(at.own) == 0) {
		return nil
	}
	obstacle := &Obstacle{
		Why:  fmt.Sprintf("the sandbox is on %s, and the project on %s", r.sandbox.where(), r.project.where()),
		Ways: []Way{WayPull, WayBranch},
	}
	if len(uncommitted) > 0 {
		obstacle.Why += ", so the uncommitted changes in " + text.Some(uncommitted, pathsNamed) + " have no place there"
	}
	if at.place == following && len(at.own) > 0 && commits && !onNoBranch {
		obstacle.Git = "commit them in the sandbox, so that they land on its branch"
	}
	// A pull leaves the sandbox on a branch that it chose and committed to.
	if at.place == ownBranch || at.place == usersBranch || at.rewrote {
		obstacle.Ways = []Way{WayBranch}
		switch {
		case onNoBranch:
			obstacle.Git = "put the sandbox's commits on a branch there, with git switch -c"
		case commits:
			obstacle.Git = "commit them in the sandbox, so that they land on its branch"
		}
		if r.branchedFromProject() {
			obstacle.Ways = append(obstacle.Ways, WayNoCommits)
		}
	}
	return obstacle
}

// landings lists the branches that the sandbox moved, the checked-out one last. Only a branch that either side
// has checked out stops the apply: another that cannot land stays behind, with a note.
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
				obstacle = &Obstacle{Why: why, Ways: []Way{WayBranch}}
			}
		}
		switch {
		case obstacle == nil:
			l := r.landing(ref, tip)
			l.ours, l.Replayed = d.ours, tip != d.ours
			if l.Replayed {
				l.Brought = append(l.Brought, d.own[max(0, len(d.own)-historyWindow):]...)
			}
			if len(l.stagedLost) > 0 {
				return nil, &Obstacle{
					Why: "the project's index has unmerged entries, or staged lines that are in no file, where the commits change " + text.Some(l.stagedLost, pathsNamed),
					Git: "commit, unstage or settle those in the project", Ways: []Way{WayNoCommits, WayBranch},
				}
			}
			landings = append(landings, l)
		case ref == r.sandbox.checkedOut():
			return nil, obstacle
		case ref == r.project.checkedOut():
			return nil, &Obstacle{Why: obstacle.Why, Paths: obstacle.Paths, Git: "switch to that branch in the sandbox", Ways: []Way{WayBranch}}
		default:
			plan.Notes = append(plan.Notes, r.sentence("The branch %s stays in the sandbox: %s.", branchName(ref), obstacle.Why))
		}
	}
	return landings, nil
}

// tipFor returns the commit that a branch of the project should move to, or "".
func (r *repository) tipFor(ref string) (tip string, d divergence, _ *Obstacle) {
	was, theirs, ours := r.lastShared(ref), r.theirs(ref), r.sandbox.at(ref)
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
			return r.pastMerged(d, ours), d, nil
		}
	}
	name := branchName(ref)
	switch d = r.diverge(ref, was, ours, theirs); {
	case d.back && !r.takesBack(d):
		obstacle := &Obstacle{Why: "the sandbox took the branch " + name + " back to an older commit", Ways: []Way{WayPull, WayBranch}}
		if ref != r.project.checkedOut() && theirs == was { // A pull leaves that branch as it is.
			obstacle.Git, obstacle.Ways = "bring it forward in the sandbox, with git merge "+short(theirs), []Way{WayBranch}
		}
		return "", d, obstacle
	case len(d.own) == 0 && !d.back:
		return "", d, nil
	case d.rewrote && theirs != was:
		return "", d, &Obstacle{
			Why:  fmt.Sprintf("the sandbox rewrote the history of the branch %s, which the project has since moved to %s", name, short(theirs)),
			Ways: []Way{WayPull, WayBranch},
		}
	case d.rewrote && r.mergeBase(was, ours) == "" && r.firstAuthor(was) != r.firstAuthor(ours):
		return "", d, &Obstacle{Why: "the sandbox's branch " + name + " has no commit in common with the project's", Ways: []Way{WayNoCommits, WayBranch}}
	}
	joined := r.join(d, theirs, merge.Fail)
	if len(joined.conflicts) > 0 {
		return "", d, &Obstacle{
			Why:   fmt.Sprintf("the sandbox's commits on the branch %s conflict with the project's newer ones", name),
			Paths: joined.conflicts, Ways: []Way{WayMarkers, WayBranch},
		}
	}
	return joined.tip, d, nil
}

// firstAuthor returns who wrote a history's first commit, and when. An amend keeps that.
func (r *repository) firstAuthor(tip string) string {
	return r.commit(strings.Join(r.revList(tip, nil, "--first-parent", "--max-parents=0"), "")).author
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
		return []string{r.theirs(ref)}
	}
	return []string{r.theirs(ref), r.project.head()}
}

func (r *repository) madeByApply(ref string) bool {
	moves, err := r.options.Applied()
	r.fail(err)
	return slices.ContainsFunc(moves, func(m Move) bool { return m.Dir == r.dir && m.Ref == ref && m.Old == "" })
}

// pastMerged returns tip, which is or follows d.ours, without the commits whose changes the project has merged,
// so that a new branch does not repeat the last task.
func (r *repository) pastMerged(d divergence, tip string) string {
	if !d.merged {
		return tip
	}
	if again := r.replay(r.line(tip, d.shared), r.project.head(), replayOptions{}); len(again.conflicts) == 0 {
		return again.tip
	}
	return tip
}

// whyNotSet says why a branch that the project's folder has not checked out cannot be set, or is "".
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
	used, err := inUse(r.ctx, r.store.git, ref)
	r.fail(err)
	if used {
		return "the user has the branch " + name + " checked out, or is rebasing it"
	}
	return ""
}

func (r *repository) isBranchName(name string) bool {
	if name == "" || name == "HEAD" || name == "@" || name[0] == '-' {
		return false
	}
	_, err := r.store.git.run(r.ctx, "check-ref-format", branches+name)
	return err == nil
}

// landing describes the move of a ref of the project to tip.
func (r *repository) landing(ref, tip string) Landing {
	old := r.project.at(ref)
	l := Landing{
		Move:    Move{Dir: r.dir, GitDir: r.gitDir, Ref: ref, Old: old, New: tip, CheckedOut: ref == r.project.checkedOut(), Reason: stampPrefix + "of commits"},
		Objects: r.store, Files: r.commit(tip).files, Digest: old + " " + tip, repository: r,
	}
	if !l.CheckedOut && (old == "" || r.stamped(ref)) {
		l.Reason = r.stamp()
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
	if len(l.Dropped) > 0 && !l.CheckedOut && r.isLoose(old) && !r.isShared(old, ref) {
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
	for _, id := range unknown {
		changes = append(changes, r.changes(r.commit(id).parent(), id)...)
	}
	for _, d := range changes {
		if d.New.Exists() {
			l.Paths = append(l.Paths, tree.Join(r.dir, d.Path))
			r.addLarge(&l, d)
		}
	}
	slices.Sort(l.Paths)
	slices.Sort(l.NoContent)
	l.Paths, l.NoContent = slices.Compact(l.Paths), slices.Compact(l.NoContent)
	return l
}

// addLarge notes the content that a blob stands for, if it is an LFS pointer.
func (r *repository) addLarge(l *Landing, d tree.Delta) {
	content, ok := r.pointee(d.New)
	if !ok || slices.Contains(l.large, content) || r.at(r.project.dir, lfsPath(content)).Exists() {
		return
	}
	_, stored, err := r.blobs.HasBlob(r.ctx, content)
	r.fail(err)
	if stored {
		l.large = append(l.large, content)
	} else {
		l.NoContent = append(l.NoContent, tree.Join(r.dir, d.Path))
	}
}

// NewBase gives the base that the merge of the files gave the refs that go with them. It also returns the git
// folders that it changed.
func (s *Sides) NewBase(plan *Plan, base tree.Hash) (_ tree.Hash, gitDirs []string, _ error) {
	root := s.edit(folder(base))
	for _, r := range s.repositories {
		now, planned := plan.baseRefs[r]
		if !planned || maps.Equal(now, r.base.refs) {
			continue
		}
		d := s.edit(r.base.dir)
		objects := s.withObjects(s.at(r.base.dir, "objects"), s.at(r.sandbox.dir, "objects"))
		d.set("objects", objects)
		d.writeRefs(r.base.refs, now)
		switch now.head() {
		case r.base.head():
		case r.sandbox.head():
			d.set("index", s.at(r.sandbox.dir, "index"))
		default:
			d.set("index", r.indexAt(now.head(), true))
		}
		root.set(r.gitDir, d.done())
		gitDirs = append(gitDirs, r.gitDir)
	}
	return root.done().Hash, gitDirs, s.err
}
