package service

import (
	"cmp"
	"context"
	"errors"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/support/errs"
)

// Outside returns the link of a sandbox that runs elsewhere, and the name of the history that a sandbox
// of the same name has here. The link has no Box, and nothing is created. Its tasks must have ended
// before [Service.Close].
func (s *Service) Outside(ctx context.Context, caller Caller) (link Link, thread string, err error) {
	link, err = administer(ctx, s, caller, func(c *call) (Link, error) {
		c.name = cmp.Or(caller.Sandbox, DefaultSandbox)
		if err := sandbox.CheckName(c.name); err != nil {
			return Link{}, err
		}
		history, err := c.history(ctx)
		if err != nil && !errors.Is(err, errs.NotFound) {
			return Link{}, err
		}
		thread = history.ID()
		b := c.backend
		return Link{Scope: c.scope(), Gate: b.gate, Store: b.store, Config: b.config.Current, Policy: b.policy, Maskers: b.hostMaskers, Go: b.tasks.Go}, nil
	})
	return link, thread, err
}
