package gitrepo

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// A BranchRequest says what [Sides.PlanBranch] should put on a branch.
type BranchRequest struct {
	Branch  string
	Sandbox string // its name, for the message of the work commit
	Guest   Guest
	// Changes are the sandbox's changes since [Sides.Start] that should go on the branch. Force lists the ignored files
	// among them.
	Changes []tree.Change
	Force   []string
	Covers  func(path string) bool // whether this apply is about a path; the branch keeps what it has of others
}

// A BranchPlan says what a branch will hold. If the branch holds that already, the landing's Old and New are equal.
type BranchPlan struct {
	Landing
	Plan *Plan // for [Sides.NewBase]
	// NotCarried lists the submodules, nested repositories and files whose changes the branch does not carry.
	NotCarried []string
	// LeftOut lists the uncommitted files that stay off the branch, because their changes are the project's too.
	LeftOut []string
}

const reflogPrefix = "sandbox-mcp apply "

// ownerMark returns the reflog message with which this sandbox moves a branch that it made.
func (r *repository) ownerMark() string {
	owner, err := r.options.Owner()
	r.Fail(err)
	return reflogPrefix + tree.Sum([]byte(owner)).String()[:12]
}

// isOwnBranch reports whether this sandbox made a branch of the project, and nobody has moved it since.
func (r *repository) isOwnBranch(ref string) bool {
	return r.feed(nil, "log", "--walk-reflogs", "--no-show-signature", "-1", "--format=%H %gs", ref, "--") == r.project.refs[ref]+" "+r.ownerMark()
}

const workCommitPrefix = "Uncommitted changes of the sandbox "

// isWorkCommit reports whether a commit is one that an apply made of a sandbox's uncommitted changes.
func (r *repository) isWorkCommit(id string) bool {
	return strings.HasPrefix(r.commit(id).message, workCommitPrefix)
}

// isShared reports whether any ref of the project other than branch leads to a commit, as after a push.
func (r *repository) isShared(id, branch string) bool {
	others := maps.Clone(r.project.refs)
	delete(others, branch)
	return len(r.revList(id, others.objects(), "-n", "1")) == 0
}

// PlanBranch plans to put the sandbox's commits on a branch of the project, followed by a work commit of its other
// changes. The branch must be new, or one that this sandbox made and the user has neither moved nor checked out.
func (s *Sides) PlanBranch(request BranchRequest) (plan BranchPlan, err error) {
	defer func() {
		if err = cmp.Or(s.Err, err); err != nil {
			err = fmt.Errorf("apply to branch %q: %w", request.Branch, err)
		}
	}()
	if len(s.repositories) == 0 || s.repositories[0].dir != "" || s.repositories[0].project.refs == nil {
		return plan, errs.InvalidArgument.Errorf("the project is not a git repository, or was none when the sandbox last pulled; apply without a branch")
	}
	r, ref := s.repositories[0], branches+request.Branch
	if !r.canReadCommits() {
		return plan, r.failure
	}
	if !r.isBranchName(request.Branch) {
		return plan, errs.InvalidArgument.Errorf("git does not take that as a branch's name; use one like agent/work")
	}
	old, why := r.project.refs[ref], r.whyNotSet(ref)
	if why == "" && (ref == r.project.checkedOut() || old != "" && !r.isOwnBranch(ref)) {
		why = "that branch exists, and this sandbox did not make it or the user has moved it"
	}
	if why != "" {
		return plan, errs.Conflict.Errorf("%s; choose another name", why)
	}

	var earlier []rawChange
	endsInWorkCommit := r.isWorkCommit(old)
	if endsInWorkCommit {
		earlier = parseRaw(r.feed(nil, "diff-tree", "-r", "--root", "--no-commit-id", "--raw", "--no-renames", "-z", old, "--"))
	}
	ours, staged, err := r.receiveWork(request, old, earlier)
	if err != nil {
		return plan, err
	}
	tip := ours
	if at := r.position(); at.merged && !r.leadsTo(r.project.head(), at.shared) {
		tip = r.withoutMerged(at.divergence, ours)
	}
	replayed := tip != ours
	if endsInWorkCommit {
		tip = r.replaceWorkCommit(old, tip, ref)
	}

	plan = BranchPlan{Landing: r.landing(ref, tip), Plan: &Plan{}, NotCarried: staged.repositories, LeftOut: staged.leftOut}
	plan.ours, plan.Replayed = ours, replayed
	now := r.commit(tip)
	if r.isWorkCommit(tip) {
		plan.Digest = fmt.Sprint(old, now.parents, now.files) // A work commit's id depends on the time, so it cannot be in the digest.
	}
	plan.Lost = slices.DeleteFunc(plan.Lost, func(c Commit) bool { return r.leadsTo(r.project.head(), c.ID) })
	if ref == r.sandbox.checkedOut() && ref != r.base.checkedOut() {
		// The sandbox has a branch of this name checked out. Note it in the base, so that a later apply knows where it
		// stood.
		baseRefs := maps.Clone(r.base.refs)
		baseRefs.set(ref, r.sandbox.head())
		plan.Plan.baseRefs = map[*repository]refs{r: baseRefs}
	}
	for _, d := range plan.Changes {
		if isSubmodule(d.New) {
			plan.NotCarried = append(plan.NotCarried, d.Path)
		}
	}
	repositories := plan.NotCarried
	for _, c := range request.Changes {
		inRepository := slices.ContainsFunc(repositories, func(dir string) bool { return tree.Within(c.Path, dir) })
		if c.Operation != tree.Deleted && !inRepository && !r.inCommit(tip, c.Path).Exists() {
			plan.NotCarried = append(plan.NotCarried, c.Path)
		}
	}
	slices.Sort(plan.NotCarried)
	plan.NotCarried = slices.Compact(plan.NotCarried)
	return plan, nil
}

// replaceWorkCommit returns the new tip for a branch whose old tip is a work commit. A new work commit replaces the old
// one. If the user has pushed the old one or built on it, the new one goes on top of it instead.
func (r *repository) replaceWorkCommit(old, tip, ref string) string {
	if !r.isWorkCommit(tip) {
		return tip
	}
	now, floor := r.commit(tip), old
	if !r.isShared(old, ref) {
		floor = r.commit(old).parent()
	}
	bottom := floor
	for r.isWorkCommit(bottom) && bottom != now.parent() {
		bottom = r.commit(bottom).parent()
	}
	switch {
	case bottom != now.parent():
		return tip // The sandbox has made commits since.
	case now.files == r.commit(old).files:
		return old
	case floor == now.parent():
		return tip
	default:
		return r.recommit(now, floor, nil)
	}
}

// receiveWork has the sandbox's own git make the work commit, since the sandbox's filters may run only there. It then
// checks that commit into the quarantine.
func (r *repository) receiveWork(request BranchRequest, old string, earlier []rawChange) (tip string, _ staging, _ error) {
	e, err := startExport(r.Ctx, request.Guest)
	if err != nil {
		return "", staging{}, err
	}
	defer e.close(r.Ctx)
	head := r.sandbox.head()
	if old != "" && r.leadsTo(head, old) {
		earlier = nil
	}
	staged := staging{export: e, BranchRequest: request}
	for _, d := range r.changes(r.mergeBase(r.position().to, head), head) {
		staged.committed = append(staged.committed, d.Path)
	}
	if err := staged.fill(r.Ctx, earlier); err != nil {
		return "", staged, err
	}
	if tip, err = e.pack(r.Ctx, workCommitPrefix+request.Sandbox, head); err != nil || tip == head {
		return tip, staged, err
	}
	pack, err := request.Guest.Open(r.Ctx, e.dir+"/pack")
	if err != nil {
		return "", staged, err
	}
	defer pack.Close()
	return tip, staged, r.store.receive(r.Ctx, pack, []string{tip + "^{commit}"})
}
