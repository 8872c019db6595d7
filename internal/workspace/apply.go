package workspace

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// An ApplyRequest says what to write to the project.
type ApplyRequest struct {
	Paths     []string // none means all, with the commits
	NoCommits bool     // write the files, and leave the commits in the sandbox
	DryRun    bool
	Branch    string // if set, the work goes on this branch, and the project's working tree is left alone
	Audience  Audience

	// Reviewed, if set, is the [Review.Digest] that the plan must still have.
	Reviewed string
	// Chosen, if set, takes the place of Paths. It has the [FileChange.Key] of each change to write.
	Chosen []string
}

// Applied is the result of an apply: its plan, without the content of the files.
type Applied struct {
	Plan
	Checkpoint string
}

// A PendingApply is an apply that is planned, and not yet written. Close it soon: it holds the locks of the sandbox and
// of the project, so its holder must not wait for a person.
type PendingApply struct {
	Plan *Plan

	request       ApplyRequest
	txn           *txn
	work          *outgoing
	unlockProject func()
}

// PlanApply works out what an apply of the sandbox's changes and commits would write. Conflicts show here.
func (w *Workspace) PlanApply(ctx context.Context, request ApplyRequest) (*PendingApply, error) {
	if err := w.isolation.checkApply(request); err != nil {
		return nil, err
	}
	t, err := w.begin(ctx)
	if err != nil {
		return nil, err
	}
	p := &PendingApply{request: request, txn: t}
	if err := p.makePlan(ctx); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *PendingApply) makePlan(ctx context.Context) (err error) {
	t := p.txn
	if err := t.scan(ctx, t.exact()); err != nil {
		return err
	}
	// There is no project if the strategy does the writing.
	var project *projectScan
	if t.project != nil {
		scanned, unlock, err := t.lockProjectForApply(ctx)
		if err != nil {
			return err
		}
		project, p.unlockProject = scanned, unlock
	}
	var chosen choice
	if len(p.request.Chosen) > 0 {
		if chosen, err = t.choose(ctx, project, p.request.Chosen); err != nil {
			return err
		}
		if p.request.Paths, err = chosen.pathsToApply(t.trees(ctx), t.head.Base, t.present); err != nil {
			return err
		}
	}
	if p.work, err = t.outgoing(ctx, project, p.request.Paths); err != nil {
		return err
	}
	plan := p.work.plan
	if p.request.Branch != "" {
		plan = p.work.planBranch
	}
	if p.Plan, err = plan(ctx, p.request); err != nil {
		return err
	}
	if p.request.Reviewed != "" && p.request.Reviewed != cmp.Or(p.Plan.Digest, noPlan) {
		return t.refuseStale(ctx)
	}
	if len(p.request.Chosen) > 0 {
		if err := chosen.checkPlan(p.Plan); err != nil {
			return err
		}
	}
	return t.isolation.completePlan(ctx, p.request, p.Plan)
}

// Write carries out the plan, all or nothing. For a dry run it only returns the plan. Call it at most once.
func (p *PendingApply) Write(ctx context.Context, cause Cause) (Applied, error) {
	t, request, plan := p.txn, p.request, p.Plan
	if request.DryRun {
		return Applied{Plan: *plan}, nil
	}
	// The user may have moved a branch since the plan was made.
	if err := plan.moves().Check(ctx, t.projectPath); err != nil {
		return Applied{}, request.Audience.explainObstacle(err, "written")
	}
	id, err := t.isolation.write(ctx, p.work, request, plan, cause)
	if err != nil {
		return Applied{}, err
	}
	if request.Branch != "" && len(plan.landings) > 0 {
		// The branch is written in any case. Without this record, its work merely goes on counting as unapplied.
		_ = t.project.deliveries().Put(ctx, projectTenant, t.ID(), delivery{Tip: plan.landings[0].New})
	}
	p.releaseProject()

	applied := Applied{*plan, id}
	if plan.thenPull {
		// The project has all of the sandbox's work now, so its version wins any conflict.
		if _, err := t.pull(ctx, PullRequest{OnConflict: merge.KeepSource}, checkpoint.AutoPull, Cause{}); err != nil {
			applied.Notes = append(applied.Notes, fmt.Sprintf("The sandbox is not on the project's new commit yet, since it could not pull: %v.", err))
		}
	}
	return applied, nil
}

func (p *PendingApply) releaseProject() {
	if p.work != nil {
		p.work.close()
	}
	if p.unlockProject != nil {
		p.unlockProject()
	}
	p.work, p.unlockProject = nil, nil
}

// Close releases the locks. The content of the plan's files cannot be read afterwards.
func (p *PendingApply) Close() {
	p.releaseProject()
	p.txn.release()
}

// writeToProject changes the project's files and branches, and records the new base in a checkpoint. It returns that
// checkpoint's id, or "" if there was nothing to record.
func (o *outgoing) writeToProject(ctx context.Context, request ApplyRequest, plan *Plan, cause Cause) (string, error) {
	// A restore or a fork pauses automatic pulls. An apply to the working tree ends that pause.
	paused := o.head.AutoPullPaused && request.Branch != ""
	baseChanges, err := o.compare(ctx, o.head.Base, plan.base)
	if err != nil || !plan.writes && !baseChanges.any && paused == o.head.AutoPullPaused {
		return "", err
	}
	if _, err := o.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return "", err
	}
	lineage, err := o.lineageOf(ctx, &o.head)
	if err != nil {
		return "", err
	}
	next := checkpoint.Checkpoint{
		ID: checkpoint.NewID(), Reason: checkpoint.Apply, Root: o.present, Base: plan.base, AutoPullPaused: paused, Minor: true,
		Summary: "apply to the project",
	}
	ignored := o.ignored(ctx, o.present, plan.from)
	return next.ID, o.project.writeJournaled(ctx, projectWrite{
		store: o.Store, batch: o.batch, rules: o.rules,
		entry: journalEntry{
			Sandbox: o.Name, Scope: o.Scope, Lineage: lineage, Checkpoint: next.ID, Head: o.git.BaseHead(),
			From: plan.from, To: plan.to, OldBase: o.head.Base, NewBase: plan.base, Moves: plan.moves(), BaseGits: plan.baseGits,
		},
		keepTime: func(d tree.Delta) bool {
			return d.New.IsLeaf() && !d.Old.Same(d.New) && ignored.Ignored(d.Path, false)
		},
		publish: func() error { return o.git.Publish(plan.landings) },
		record: func(ctx context.Context, entry journalEntry) error {
			before := o.head.Applies
			o.head.Applies = entry.Number
			err := o.append(ctx, next, cause)
			if err != nil {
				o.head.Applies = before
			}
			return err
		},
	})
}

// gitTimeout bounds one run of git in the sandbox, whose configuration may make it do anything.
const gitTimeout = 5 * time.Minute

// guestGit lets package gitrepo run git inside the sandbox.
func (w *Workspace) guestGit() gitrepo.Guest {
	return gitrepo.Guest{
		Run: func(ctx context.Context, script string) (string, error) {
			ctx, cancel := context.WithTimeout(ctx, gitTimeout)
			defer cancel()
			result, err := wire.Exec.Call(ctx, w.session, wire.ExecRequest{Command: script, Excerpt: wire.MaxExcerpt})
			if err == nil && (result.ExitCode != 0 || result.Truncated) {
				err = errs.Unavailable.Errorf("git in the sandbox ended with exit code %d: %s", result.ExitCode, text.Tail(strings.TrimSpace(result.Stderr), 2000))
			}
			return result.Stdout, err
		},
		Open: func(ctx context.Context, path string) (io.ReadCloser, error) {
			content, _, err := wire.Open(ctx, w.session, wire.OpenRequest{Path: wire.Path{Name: path}})
			return content, err
		},
	}
}

// planBranch plans an apply that puts the work on a branch, and leaves the project's working tree alone.
func (o *outgoing) planBranch(ctx context.Context, request ApplyRequest) (*Plan, error) {
	if err := o.checkPaths(ctx, request.Paths, o.present, o.head.Base); err != nil {
		return nil, err
	}
	work, err := o.difference(ctx)
	if err != nil {
		return nil, err
	}
	branch := gitrepo.BranchRequest{
		Branch: request.Branch, Guest: o.guestGit(), Sandbox: o.Name, Changes: work.Changed, Covers: o.selected.covers,
	}
	for _, d := range work.deltas {
		if o.selected.isIgnored(d) {
			branch.Force = append(branch.Force, d.Path)
		}
	}
	planned, err := o.git.PlanBranch(branch)
	if err != nil {
		return nil, err
	}
	plan := &Plan{from: o.projectScan.root, to: o.projectScan.root}
	if plan.base, plan.baseGits, err = o.git.NewBase(planned.Plan, o.head.Base); err != nil {
		return nil, err
	}
	if planned.New != planned.Old {
		plan.landings = []gitrepo.Landing{planned.Landing}
	}
	if len(planned.NotCarried) > 0 {
		plan.Notes = append(plan.Notes, fmt.Sprintf("The branch does not carry the changes in %s, as with any submodule or nested repository; apply those without a branch.", listPaths(planned.NotCarried)))
	}
	ignored := o.ignored(ctx, o.head.Base)
	if foreign := slices.DeleteFunc(planned.LeftOut, func(path string) bool { return ignored.Ignored(path, false) }); len(foreign) > 0 {
		plan.Notes = append(plan.Notes, fmt.Sprintf("The branch leaves out uncommitted changes that came from the project or were applied to it: %s. To include any, commit it in the sandbox.", listPaths(foreign)))
	}
	if left := o.git.Unapplied([]gitrepo.Landing{planned.Landing}); len(left) > 0 {
		plan.Notes = append(plan.Notes, "The branch carries only what is checked out. These stay in the sandbox: "+listPaths(left)+".")
	}
	return plan, o.describe(ctx, plan, request.Audience)
}
