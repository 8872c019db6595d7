package workspace

import (
	"context"
	"errors"
	"strings"

	"sandbox-mcp/internal/wire"
)

// Prepare runs before each call. It undoes an interrupted edit, and pulls the project's changes if the
// sandbox has no work of its own. The notice, which is mostly "", is a line for the call's result.
func (w *Workspace) Prepare(ctx context.Context) (notice string, err error) {
	w.follow.Lock()
	defer w.follow.Unlock()
	if !w.recovered {
		if err := w.recover(ctx); errors.Is(err, wire.ErrLost) || ctx.Err() != nil {
			return "", err
		}
		w.recovered = true // A workspace past a limit must still run commands. Each scan tries again.
	}
	notice, err = w.followProject(ctx)
	return strings.TrimSpace(notice), err
}

// Fresh tells a workspace that was just filled that it has nothing to recover from.
func (w *Workspace) Fresh() {
	w.follow.Lock()
	defer w.follow.Unlock()
	w.recovered = true
}

func (w *Workspace) recover(ctx context.Context) error {
	head, err := w.head(ctx)
	if err != nil {
		return err
	}
	journal, err := wire.FolderJournal.Call(ctx, w.session, wire.None{})
	if err != nil || journal.Head != head.ID {
		return err
	}
	t, err := w.beginScanned(ctx)
	if err == nil {
		t.end()
	}
	return err
}
