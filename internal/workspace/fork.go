package workspace

import (
	"context"
	"slices"
	"time"

	"sandbox-mcp/internal/store/checkpoint"
)

// Fork starts the history of the sandbox named to, which must be empty, from an id, a label, base or previous.
func (w *Workspace) Fork(ctx context.Context, from, to string, now time.Time) error {
	t, err := w.begin(ctx)
	if err != nil {
		return err
	}
	defer t.release()
	name := from
	if from == NamePrevious {
		if name, err = t.previous(ctx); err != nil {
			return err
		}
	}
	found, err := t.resolve(ctx, name)
	if err == nil {
		found, err = t.forCopy(ctx, found)
	}
	if err == nil {
		found, _, err = t.withLaterApplies(ctx, found)
	}
	if err != nil {
		return err
	}
	parent, err := w.lineageOf(ctx, found.baseOf)
	if err != nil {
		return err
	}
	root := checkpoint.Checkpoint{
		ID: checkpoint.NewID(), History: History{Scope: w.Scope, Name: to}.ID(), CreatedAt: now, Reason: checkpoint.ForkRoot,
		Root: found.root, Base: found.base, Applies: t.head.Applies, AutoPullPaused: true, Summary: "fork of " + from + " of " + w.Name,
	}
	if found.id != "" {
		root.Summary, root.Conversation, root.Artifacts = "forked from "+found.id, found.baseOf.Conversation, found.baseOf.Artifacts
	}
	root.Forks = append(slices.Clone(parent.Forks), checkpoint.ForkPoint{
		ID: root.ID, Parent: parent.First, Source: found.id, At: found.baseOf.CreatedAt.UnixNano(), Applies: root.Applies,
	})
	t.writer.Release()
	lease, err := w.Store.AwaitWriter(ctx, root.History)
	if err != nil {
		return err
	}
	defer lease.Release()
	return w.Store.Append(ctx, root, "", lease, t.batch)
}

// A lineage identifies one sandbox, as opposed to an earlier one with the same name, and says what it was forked from.
// Its JSON form is part of the state format.
type lineage struct {
	First string                 `json:"first,omitempty"` // the id of the checkpoint that it started with
	Forks []checkpoint.ForkPoint `json:"forks,omitempty"`
}

// lineageOf returns the lineage of the sandbox that took a checkpoint. A change of strategy starts a new lineage.
func (h History) lineageOf(ctx context.Context, c *checkpoint.Checkpoint) (found lineage, _ error) {
	all, err := h.Store.List(ctx, c.History)
	for _, earlier := range all {
		if earlier.Parent == "" || earlier.Reason == checkpoint.Initial {
			found = lineage{earlier.ID, earlier.Forks}
		}
		if earlier.ID == c.ID {
			break
		}
	}
	return found, err
}

// ancestry returns at most limit checkpoints, newest first. For a fork it continues in the history that was forked, if
// that still exists.
func (h History) ancestry(ctx context.Context, limit int) ([]checkpoint.Checkpoint, error) {
	steps, err := h.Recent(ctx, limit)
	for err == nil && len(steps) > 0 && len(steps) < limit {
		forks := steps[len(steps)-1].Forks
		if len(forks) == 0 {
			break
		}
		var source *checkpoint.Checkpoint
		if source, err = h.Store.Get(ctx, forks[len(forks)-1].Source); source == nil {
			break
		}
		var earlier []checkpoint.Checkpoint
		earlier, err = h.Store.List(ctx, source.History)
		earlier = earlier[:max(0, slices.IndexFunc(earlier, func(c checkpoint.Checkpoint) bool { return c.ID == source.ID }))]
		slices.Reverse(earlier)
		steps = slices.Concat(steps, []checkpoint.Checkpoint{*source}, earlier)
	}
	return steps[:min(len(steps), limit)], err
}

// owns reports whether this sandbox made an apply, or was forked from the one that made it after that apply.
func (l lineage) owns(apply journalEntry) bool {
	return apply.Lineage.First == l.First || slices.ContainsFunc(l.Forks, func(f checkpoint.ForkPoint) bool {
		return f.Parent == apply.Lineage.First && apply.Number <= f.Applies
	})
}

// divergedAt returns the fork at which two sandboxes separated, and whether they have a common origin at all.
func (l lineage) divergedAt(other lineage) (_ checkpoint.ForkPoint, related bool) {
	a, b := l.Forks, other.Forks
	for len(a) > 0 && len(b) > 0 && a[0].ID == b[0].ID {
		a, b = a[1:], b[1:]
	}
	switch {
	case len(a) == 0 && len(b) == 0:
		return checkpoint.ForkPoint{}, false
	case len(a) == 0:
		return b[0], b[0].Parent == l.First
	case len(b) == 0:
		return a[0], a[0].Parent == other.First
	case b[0].At < a[0].At:
		return b[0], a[0].Parent == b[0].Parent
	default:
		return a[0], a[0].Parent == b[0].Parent
	}
}
