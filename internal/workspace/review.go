package workspace

import (
	"cmp"
	"context"
	"io"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

// A Review is what an apply would write, or what one checkpoint changed. It is valid until the function that got it returns.
type Review struct {
	Plan
	Checkpoint string // the newer state
	CanApply   bool   // these are the unapplied changes, and there is a project to take them
	// Refusal says why an apply would be refused. The difference is then the sandbox's work, unmerged.
	Refusal string
}

// noPlan is the digest of a review that shows nothing to write.
const noPlan = "none"

// Sides returns the old and the new entry of Changed[i].
func (d *Difference) Sides(i int) (before, after tree.Entry) { return d.shown(i).Old, d.shown(i).New }

// WriteHunks writes the changed lines of Changed[i].
func (d *Difference) WriteHunks(ctx context.Context, w io.Writer, i int) error {
	return merge.WriteHunks(ctx, w, d.objects, d.shown(i))
}

// Review calls use with what a checkpoint changed, or for "" with what an apply of the newest one would write.
// It reads only the store and the project, so it needs no session and holds up no call.
func (w *Workspace) Review(ctx context.Context, name string, audience Audience, use func(*Review) error) error {
	batch, err := w.Store.Begin(ctx)
	if err != nil {
		return err
	}
	defer batch.Close() // What it drops is garbage.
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
	var seen *view
	if review.CanApply {
		project, err := t.viewProject(ctx, false)
		if err != nil {
			return err
		}
		seen = &project
	}
	o, err := t.outgoing(ctx, seen, nil)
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

// reviewStep compares the first checkpoint of a history with its base, as it has no parent.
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

// difference compares two states, under the ignore rules of the newer one and of another.
func (t *txn) difference(ctx context.Context, from, to, other tree.Hash, hidden []folder.Hidden) (Difference, error) {
	difference := Difference{objects: t.batch}
	selected := selection{blind: newBlindSpots(t.rules, hidden), ignored: t.ignored(ctx, to, other)}
	err := selected.changes(ctx, t.batch, from, to, difference.add)
	return difference, err
}

// checkReviewed refuses unless a plan is the one that was reviewed, if one was. It saves the present state
// first, so that the next review shows it.
func (t *txn) checkReviewed(ctx context.Context, digest string, plan *Plan) error {
	if digest == "" || digest == cmp.Or(plan.Digest, noPlan) {
		return nil
	}
	if _, err := t.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return err
	}
	return errs.Conflict.Errorf("the sandbox or the project has changed since that diff was shown, so nothing was written; read the new diff, and apply again")
}

// Capture takes a checkpoint of the changes that no call has reported, if there are any.
func (w *Workspace) Capture(ctx context.Context) (Outcome, error) {
	return w.Save(ctx, checkpoint.Automatic, unrecorded)
}
