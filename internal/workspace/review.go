package workspace

import (
	"context"
	"io"
	"slices"

	"sandbox-mcp/internal/checkpoint"
	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/folder"
	"sandbox-mcp/internal/merge"
	"sandbox-mcp/internal/tree"
)

// A Review is a difference between stored states. It is valid until the function that got it returns.
type Review struct {
	Difference
	Checkpoint string   // the newer state
	CanApply   bool     // these are the unapplied changes, and there is a project to take them
	Steering   []string // if so, the paths that run or steer programs on the host
}

// Sides returns the old and the new entry of Changed[i].
func (d *Difference) Sides(i int) (before, after tree.Entry) { return d.shown(i).Old, d.shown(i).New }

// WriteHunks writes the changed lines of Changed[i].
func (d *Difference) WriteHunks(ctx context.Context, w io.Writer, i int) error {
	return merge.WriteHunks(ctx, w, d.objects, d.shown(i))
}

// Review calls use with what a checkpoint changed, or for "" with what the newest one has that is not
// applied. It reads only the store and the project, so it needs no session and holds up no call.
func (w *Workspace) Review(ctx context.Context, name string, use func(*Review) error) error {
	batch, err := w.Store.Begin(ctx)
	if err != nil {
		return err
	}
	defer batch.Close() // What it drops is garbage.
	t := &turn{Workspace: w, rules: w.settings.Load().Rules, batch: batch}
	var review *Review
	if name == "" {
		review, err = t.reviewUnapplied(ctx)
	} else {
		review, err = t.reviewStep(ctx, name)
	}
	if err != nil {
		return err
	}
	if err := review.findRenames(ctx); err != nil {
		return err
	}
	return use(review)
}

func (t *turn) reviewUnapplied(ctx context.Context) (*Review, error) {
	head, err := t.Thread.head(ctx)
	if err != nil {
		return nil, err
	}
	review, other := &Review{Checkpoint: head.ID, CanApply: t.project != nil}, head.Base
	if review.CanApply {
		seen, err := t.project.view(ctx, t.batch, viewOptions{rules: t.rules, known: head.Base})
		if err != nil {
			return nil, err
		}
		other = seen.root
	}
	if review.Difference, err = t.difference(ctx, head.Base, head.Root, other, nil); err == nil && review.CanApply {
		review.Steering, err = t.steering(ctx, head.Root, review.deltas)
	}
	return review, err
}

// reviewStep compares the first checkpoint of a history with its base, as it has no parent.
func (t *turn) reviewStep(ctx context.Context, name string) (*Review, error) {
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
	return &Review{Difference: difference, Checkpoint: found.ID}, err
}

// difference compares two states, under the ignore rules of the newer one and of another.
func (t *turn) difference(ctx context.Context, from, to, other tree.Hash, hidden []folder.Hidden) (Difference, error) {
	difference := Difference{objects: t.batch}
	selected := selection{blind: newBlindSpots(t.rules, hidden), ignored: t.ignored(ctx, to, other)}
	err := selected.changes(ctx, t.batch, from, to, difference.add)
	return difference, err
}

// checkReviewed refuses unless the unapplied changes are still those of the checkpoint name, if there is
// one. It saves the present state first, so that the next review shows it.
func (t *turn) checkReviewed(ctx context.Context, name string, project tree.Hash) error {
	if name == "" {
		return nil
	}
	reviewed, err := t.Find(ctx, name)
	if err != nil {
		return err
	}
	then, err := t.difference(ctx, reviewed.Base, reviewed.Root, project, t.scanned.Hidden)
	if err != nil {
		return err
	}
	now, err := t.difference(ctx, t.head.Base, t.present, project, t.scanned.Hidden)
	if err != nil || slices.EqualFunc(then.deltas, now.deltas, sameChange) {
		return err
	}
	if _, err := t.save(ctx, checkpoint.Automatic, unrecorded); err != nil {
		return err
	}
	return errs.Conflict.Errorf("the sandbox has changed since that diff was shown, so nothing was written; read the new diff, and apply again")
}

func sameChange(a, b tree.Delta) bool {
	return a.Path == b.Path && a.Old.Same(b.Old) && a.New.Same(b.New)
}

// Capture takes a checkpoint of the changes that no call has reported, if there are any.
func (w *Workspace) Capture(ctx context.Context) (Outcome, error) {
	return w.Save(ctx, checkpoint.Automatic, unrecorded)
}
