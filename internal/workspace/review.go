package workspace

import (
	"cmp"
	"context"

	"sandbox-mcp/internal/support/errs"
)

// A Review is what an apply would write, or what one checkpoint changed. It is valid until the function that got it returns.
type Review struct {
	Plan
	Checkpoint string // the newer state
	CanApply   bool   // these are the unapplied changes, and there is a project to take them
	// Refusal says why an apply would be refused. The plan then shows the sandbox's work, not merged with the project.
	Refusal string
}

// noPlan is the digest of a review that shows nothing to write.
const noPlan = "none"

// Review calls use with what a checkpoint changed, or for "" with what an apply of the newest one would write.
// It reads only the store and the project, so it needs no session and holds up no call.
func (w *Workspace) Review(ctx context.Context, name string, audience Audience, use func(*Review) error) error {
	batch, err := w.Store.Begin(ctx)
	if err != nil {
		return err
	}
	defer batch.Close() // Nothing refers to the objects that were not committed.
	t := &txn{Workspace: w, rules: w.settings.Load().Rules, batch: batch}
	if name == "" {
		return t.reviewUnapplied(ctx, audience, use)
	}
	review, err := t.reviewStep(ctx, name)
	if err == nil {
		err = review.findRenames(ctx)
	}
	if err != nil {
		return err
	}
	return use(review)
}

func (t *txn) reviewUnapplied(ctx context.Context, audience Audience, use func(*Review) error) error {
	head, err := t.History.head(ctx)
	if err != nil {
		return err
	}
	t.head, t.present = *head, head.Root
	review := &Review{Checkpoint: head.ID, CanApply: t.project != nil}
	var scanned *projectScan
	if review.CanApply {
		project, err := t.scanProject(ctx, false)
		if err != nil {
			return err
		}
		scanned = &project
	}
	o, err := t.outgoing(ctx, scanned, nil)
	if err != nil {
		return err
	}
	defer o.close()
	if review.CanApply {
		plan, err := o.plan(ctx, ApplyRequest{Audience: audience})
		if err == nil {
			review.Plan, review.Digest = *plan, cmp.Or(plan.Digest, noPlan)
			return use(review)
		}
		if errs.ClassOf(err) != errs.Conflict {
			return err
		}
		review.Refusal, review.Digest = err.Error(), noPlan
	}
	if review.Difference, err = o.difference(ctx); err == nil {
		err = review.findRenames(ctx)
	}
	if err != nil {
		return err
	}
	return use(review)
}

// reviewStep returns what one checkpoint changed. The first of a history has no parent, and is compared with its base.
func (t *txn) reviewStep(ctx context.Context, name string) (*Review, error) {
	found, err := t.Find(ctx, name)
	if err != nil {
		return nil, err
	}
	before := state{root: found.Base}
	if found.Parent != "" {
		if before, err = t.resolve(ctx, found.Parent); err != nil {
			return nil, err
		}
	}
	difference, err := t.difference(ctx, before.root, found.Root, before.root, nil)
	return &Review{Plan: Plan{Difference: difference}, Checkpoint: found.ID}, err
}
