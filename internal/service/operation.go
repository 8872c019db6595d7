package service

import (
	"context"
	"slices"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// operate runs work that reaches every tenant, and so is only for the person at the server itself.
func operate[R any](ctx context.Context, s *Service, caller Caller, work func(*call) (R, error)) (result R, _ error) {
	if !caller.User || caller.Remote || caller.Tenant != "" {
		return result, errs.Denied.Errorf("only the server's operator can do that, on its command line")
	}
	return administer(ctx, s, caller, work)
}

// Pools lists the pools, the default first.
func (s *Service) Pools(ctx context.Context, caller Caller) ([]Pool, error) {
	return operate(ctx, s, caller, func(c *call) ([]Pool, error) { return c.pools(ctx) })
}

func (c *call) pools(ctx context.Context) ([]Pool, error) {
	listed, err := c.backend.manager.Pools(ctx, c.loaded)
	pools := make([]Pool, len(listed))
	for i, p := range listed {
		pools[i] = Pool{
			Name: p.Name, Provider: p.Provider, Address: p.Address, MaxTotal: p.MaxTotal, MaxPerUser: p.MaxPerUser,
			Sandboxes: p.Sandboxes, Default: i == 0,
		}
	}
	return pools, err
}

// AddPool records a pool in the user's own configuration.
func (s *Service) AddPool(ctx context.Context, caller Caller, pool Pool) error {
	_, err := operate(ctx, s, caller, func(c *call) (string, error) {
		// The first pool is the default, so an added one would otherwise move every sandbox.
		if len(c.loaded.Config.Pools) == 0 && pool.Name != sandbox.DefaultPool {
			if _, err := config.AddPool(c.loaded.Places, config.Pool{Name: sandbox.DefaultPool}); err != nil {
				return "", err
			}
		}
		return config.AddPool(c.loaded.Places, config.Pool{
			Name: pool.Name, Provider: pool.Provider, Address: pool.Address, MaxTotal: pool.MaxTotal, MaxPerUser: pool.MaxPerUser,
		})
	})
	return err
}

// RemovePool removes a pool from the user's own configuration. One that is in use needs force, and its
// sandboxes then move to the default pool when they are next used.
func (s *Service) RemovePool(ctx context.Context, caller Caller, name string, force bool) error {
	_, err := operate(ctx, s, caller, func(c *call) (string, error) {
		pools, err := c.pools(ctx)
		if err != nil {
			return "", err
		}
		if i := slices.IndexFunc(pools, func(p Pool) bool { return p.Name == name }); i >= 0 && pools[i].Sandboxes > 0 && !force {
			return "", errs.Conflict.Errorf("the pool %q is in use by %s; remove those first, or give --force",
				name, text.Count(pools[i].Sandboxes, "environment"))
		}
		return config.RemovePool(c.loaded.Places, name)
	})
	return err
}

// GC runs the lifecycle's clean-up, prunes old checkpoints, and collects garbage.
func (s *Service) GC(ctx context.Context, caller Caller, request GCRequest) (GCResult, error) {
	return operate(ctx, s, caller, func(c *call) (GCResult, error) {
		var cleaned sandbox.Cleaned
		// In a damaged store, an idle workspace or an old checkpoint may hold the last good copy.
		report, err := c.backend.store.GC(ctx, store.GCOptions{Grace: request.Grace, DryRun: request.DryRun, First: func() (err error) {
			cleaned, err = c.backend.manager.CleanUp(ctx, c.loaded, sandbox.CleanUpOptions{DryRun: request.DryRun})
			return err
		}})
		return GCResult{GCReport: report, Stopped: names(cleaned.Stopped), Removed: names(cleaned.Removed), Pruned: cleaned.Pruned, Notes: Notes{cleaned.Notes}}, err
	})
}

func names(infos []sandbox.Info) []string {
	var listed []string
	for _, info := range infos {
		listed = append(listed, info.Name)
	}
	return listed
}

// Verify reads the whole store back. Damage is in the report, and no error.
func (s *Service) Verify(ctx context.Context, caller Caller) (store.VerifyReport, error) {
	return operate(ctx, s, caller, func(c *call) (store.VerifyReport, error) { return c.backend.store.Verify(ctx) })
}
