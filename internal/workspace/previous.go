package workspace

import (
	"context"

	"sandbox-mcp/internal/checkpoint"
	"sandbox-mcp/internal/errs"
)

// resolvePrevious finds the state before the latest change in the history.
func (h Thread) resolvePrevious(ctx context.Context) (state, error) {
	latest, err := h.latestChange(ctx)
	if err != nil {
		return state{}, err
	}
	found, err := h.resolve(ctx, latest.Parent)
	found.undoes = latest
	return found, err
}

// latestChange passes over automatic pulls, set-ups, and checkpoints that changed nothing of note.
func (h Thread) latestChange(ctx context.Context) (*checkpoint.Checkpoint, error) {
	for n := 16; ; n *= 16 {
		recent, err := h.History(ctx, n)
		if err != nil {
			return nil, err
		}
		for i := range recent {
			switch c := &recent[i]; {
			case c.Parent == "" || c.Reason == checkpoint.Initial:
				return nil, errNoChange
			case !c.Minor && c.Reason != checkpoint.AutoPull && c.Reason != checkpoint.Setup:
				return c, nil
			}
		}
		if len(recent) < n {
			return nil, errNoChange
		}
	}
}

var errNoChange = errs.NotFound.Errorf("there is no %q state: nothing has changed since the sandbox was made; call history to list checkpoints", NamePrevious)

// pin gives previous its meaning while the latest change is in no checkpoint yet.
func (t *turn) pin(name string, unsaved comparison) string {
	if name == NamePrevious && unsaved.major {
		return t.head.ID
	}
	return name
}

// previous names the state that a restore of previous would go to.
func (t *turn) previous(ctx context.Context) (string, error) {
	unsaved, err := t.rescan(ctx)
	if errs.ClassOf(err) == errs.LimitExceeded {
		return t.head.ID, nil
	}
	return t.pin(NamePrevious, unsaved), err
}
