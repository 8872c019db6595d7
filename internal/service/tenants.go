package service

import (
	"cmp"
	"context"

	"sandbox-mcp/internal/service/preview"
)

// Dialer returns the way to the ports of the caller's sandbox, for a preview that [Service.Preview] has
// let through the gate, perhaps in another process. It creates no sandbox.
func (s *Service) Dialer(ctx context.Context, caller Caller) (preview.Dial, error) {
	return administer(ctx, s, caller, func(c *call) (preview.Dial, error) {
		c.name = cmp.Or(caller.Sandbox, DefaultSandbox)
		return c.dialer(), nil
	})
}

// actForOwner lets the operator name any tenant's approval by its id alone, as its remedy does.
func (c *call) actForOwner(ctx context.Context, approval string) {
	if c.caller.User && !c.caller.Remote && c.caller.Tenant == "" {
		c.caller.Tenant = c.backend.gate.TenantOf(ctx, approval)
	}
}
