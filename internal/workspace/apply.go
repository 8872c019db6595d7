package workspace

import (
	"context"
	"fmt"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

// An ApplyRequest says what to write to the project.
type ApplyRequest struct {
	Paths     []string // none means all, with the commits
	NoCommits bool     // the files alone
	DryRun    bool
	Branch    string // if set, the working tree is left alone
	Audience  Audience

	// Reviewed, if set, is the [Review.Digest] that the plan must still have.
	Reviewed string

	// Approve, if not nil, sees the plan before anything is written, unless there is nothing to write or
	// this is a dry run. Its error stops the apply. It holds up the sandbox, so it must not wait for a person.
	Approve func(ctx context.Context, plan *Plan) error
}

// Applied is the result of an apply: its plan, without the content of the files.
type Applied struct {
	Plan
	Checkpoint string
}

// Apply merges the sandbox's changes into the project and lands its commits, all or nothing.
func (w *Workspace) Apply(ctx context.Context, request ApplyRequest, cause Cause) (Applied, error) {
	if w.custom.OwnsFolder() {
		return w.commitFolder(ctx, request, cause)
	}
	if err := w.needProject("apply"); err != nil {
		return Applied{}, err
	}
	if request.NoCommits && request.Branch != "" {
		return Applied{}, errs.InvalidArgument.Errorf("a branch is made of commits, so it cannot go without them; leave out one of the two")
	}
	t, err := w.beginScanned(ctx)
	if err != nil {
		return Applied{}, err
	}
	defer t.end()
	applied, err := t.apply(ctx, request, cause)
	if err != nil || request.DryRun || !applied.thenPull {
		return applied, err
	}
	// The project has all of the sandbox's work now, so its version is the right one.
	if _, err := t.pull(ctx, PullRequest{OnConflict: merge.KeepSource}, checkpoint.AutoPull, Cause{}); err != nil {
		applied.Notes = append(applied.Notes, fmt.Sprintf("The sandbox is not on the project's new commit yet, since it could not pull: %v.", err))
	}
	return applied, nil
}

func (t *txn) apply(ctx context.Context, request ApplyRequest, cause Cause) (Applied, error) {
	unlock, err := t.project.lock(ctx, t.Store, t.rules)
	if err != nil {
		return Applied{}, err
	}
	defer unlock()
	seen, err := t.viewProject(ctx, true)
	if err != nil {
		return Applied{}, err
	}
	o, err := t.outgoing(ctx, &seen, request.Paths)
	if err != nil {
		return Applied{}, err
	}
	defer o.close()
	var plan *Plan
	if request.Branch != "" {
		plan, err = o.planBranch(ctx, request)
	} else {
		plan, err = o.plan(ctx, request)
	}
	if err == nil {
		err = t.checkReviewed(ctx, request.Reviewed, plan)
	}
	if err != nil {
		return Applied{}, err
	}

	writes, strategyCommits := plan.Digest != "", false
	if len(request.Paths) == 0 && request.Branch == "" {
		strategyCommits, err = t.custom.addToPlan(ctx, plan)
	}
	if err != nil || request.DryRun {
		return Applied{Plan: *plan}, err
	}
	if (writes || strategyCommits) && request.Approve != nil {
		err = request.Approve(ctx, plan)
	}
	if err == nil {
		err = request.Audience.refusal(plan.moves().Check(ctx, t.project.path), "written")
	}
	if err == nil && strategyCommits {
		err = t.custom.Commit(ctx, t.custom.Ref)
	}
	if err != nil {
		return Applied{}, err
	}
	id, err := o.write(ctx, plan, writes, request.Branch == "", cause)
	if err != nil {
		return Applied{}, err
	}
	if request.Branch != "" && len(plan.landings) > 0 {
		// The branch stands in any case. Without the record, its work only counts as unapplied still.
		_ = t.project.deliveries().Put(ctx, projectTenant, t.ID(), delivery{Tip: plan.landings[0].New})
	}
	return Applied{*plan, id}, nil
}

// write changes the project, and records the new base. It returns the checkpoint, if one was needed. With release,
// the sandbox may follow the project again.
func (o *outgoing) write(ctx context.Context, plan *Plan, writes, release bool, cause Cause) (string, error) {
	base, err := o.compare(ctx, o.head.Base, plan.base)
	if err != nil || !writes && !base.any && (!o.head.AutoPullPaused || !release) {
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
		ID: checkpoint.NewID(), Reason: checkpoint.Apply, Root: o.present, Base: plan.base, AutoPullPaused: o.head.AutoPullPaused && !release, Minor: true, Summary: "apply to the project",
	}
	ignored := o.ignored(ctx, o.present, plan.from)
	return next.ID, o.project.transact(ctx, transaction{
		store: o.Store, batch: o.batch, rules: o.rules,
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
		entry: journalEntry{
			Sandbox: o.Name, Scope: o.Scope, Lineage: lineage, Checkpoint: next.ID, Head: o.git.BaseHead(),
			From: plan.from, To: plan.to, OldBase: o.head.Base, NewBase: plan.base, Moves: plan.moves(), BaseGits: plan.baseGits,
		},
	})
}
