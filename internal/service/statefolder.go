package service

import (
	"context"
	"errors"
	"fmt"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/support/errs"
)

// dropIfDeleted closes a backend whose state folder was deleted, so that the call opens a new one. p.mu is held.
func (p *project) dropIfDeleted(ctx context.Context) (dropped bool) {
	if p.backend != nil && p.backend.store.Deleted() {
		_ = p.backend.close(ctx, sandbox.Ending{}) // Nothing of it can be kept.
		p.backend = nil
		return true
	}
	return false
}

// noteDeletion tells one result that the state folder was deleted.
func (c *call) noteDeletion() {
	if c.backend.replaces.Swap(false) {
		c.note(fmt.Sprintf("The %s was deleted or moved, and the checkpoints and sandboxes in it are gone, with any work that was not applied. "+
			"A new one is in use. The project is unharmed.", c.stateFolder()))
	}
}

// blameDeletion replaces an error that came of the state folder's deletion during the call.
func (c *call) blameDeletion(err error) error {
	if err == nil || errors.Is(err, context.Canceled) || !c.backend.store.Deleted() {
		return err
	}
	return errs.Unavailable.Errorf("the %s was deleted or moved during the call; call again, which starts with a new one", c.stateFolder())
}

func (c *call) stateFolder() string {
	if c.caller.Remote {
		return "state folder of the server"
	}
	return "state folder " + c.loaded.Places.StateDir
}
