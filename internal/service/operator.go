package service

import (
	"context"
	"slices"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/strategy"
)

// newOperatorCall is for work that reaches every tenant, and so is only for the person at the server itself.
func (s *Service) newOperatorCall(ctx context.Context, caller Caller) (*call, error) {
	if !caller.isOperator() {
		return nil, errs.Denied.Errorf("only the server's operator can do that, on its command line")
	}
	return s.newCall(ctx, caller)
}

// Pools lists the pools, the default first.
func (s *Service) Pools(ctx context.Context, caller Caller) ([]Pool, error) {
	c, err := s.newOperatorCall(ctx, caller)
	if err != nil {
		return nil, err
	}
	listed, err := c.backend.manager.Reader.Pools(ctx, c.loaded)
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
	c, err := s.newOperatorCall(ctx, caller)
	if err != nil {
		return err
	}
	// The first pool is the default, so an added one would otherwise move every sandbox.
	if len(c.loaded.Config.Pools) == 0 && pool.Name != sandbox.DefaultPool {
		if _, err := config.AddPool(c.loaded.Places, config.Pool{Name: sandbox.DefaultPool}); err != nil {
			return err
		}
	}
	_, err = config.AddPool(c.loaded.Places, config.Pool{
		Name: pool.Name, Provider: pool.Provider, Address: pool.Address, MaxTotal: pool.MaxTotal, MaxPerUser: pool.MaxPerUser,
	})
	return err
}

// RemovePool removes a pool from the user's own configuration. One that is in use needs force, and its
// sandboxes then move to the default pool when they are next used.
func (s *Service) RemovePool(ctx context.Context, caller Caller, name string, force bool) error {
	c, err := s.newOperatorCall(ctx, caller)
	if err != nil {
		return err
	}
	pools, err := c.backend.manager.Reader.Pools(ctx, c.loaded)
	if err != nil {
		return err
	}
	for _, pool := range pools {
		if pool.Name == name && pool.Sandboxes > 0 && !force {
			return errs.Conflict.Errorf("the pool %q is in use by %s; destroy those sandboxes first, or give --force", name, text.Count(pool.Sandboxes, "environment"))
		}
	}
	_, err = config.RemovePool(c.loaded.Places, name)
	return err
}

// GC runs the lifecycle's clean-up, prunes old checkpoints, and collects garbage.
func (s *Service) GC(ctx context.Context, caller Caller, request GCRequest) (GCResult, error) {
	c, err := s.newOperatorCall(ctx, caller)
	if err != nil {
		return GCResult{}, err
	}
	var cleaned sandbox.Cleaned
	// In a damaged store, an idle workspace or an old checkpoint may hold the last good copy.
	report, err := c.backend.store.GC(ctx, store.GCOptions{Grace: request.Grace, DryRun: request.DryRun, First: func() (err error) {
		cleaned, err = c.backend.manager.Cleaner.CleanUp(ctx, c.loaded, sandbox.CleanUpOptions{DryRun: request.DryRun})
		return err
	}})
	return GCResult{
		GCReport: report, Stopped: names(cleaned.Stopped), Removed: names(cleaned.Removed), Destroyed: names(cleaned.Destroyed),
		Pruned: cleaned.Pruned, SpareBytes: cleaned.SpareBytes, Notes: Notes{cleaned.Notes},
	}, err
}

func names(infos []sandbox.Info) []string {
	var listed []string
	for _, info := range infos {
		listed = append(listed, info.Name)
	}
	return listed
}

// An AdoptStoreRequest names a store whose environments are to become this one's.
type AdoptStoreRequest struct {
	Store string
	Force bool // even if it is this store's original, and was in use a moment ago
}

// An AdoptStoreResult names the sandboxes that were taken over.
type AdoptStoreResult struct {
	AdoptResult
	Notes
}

// AdoptStore takes over from a store that is gone.
func (s *Service) AdoptStore(ctx context.Context, caller Caller, request AdoptStoreRequest) (AdoptStoreResult, error) {
	c, err := s.newOperatorCall(ctx, caller)
	if err != nil {
		return AdoptStoreResult{}, err
	}
	names, notes, err := c.backend.manager.AdoptStore(ctx, c.loaded, request.Store, request.Force)
	return AdoptStoreResult{AdoptResult{names}, Notes{notes}}, err
}

// Verify reads the whole store back. Damage is in the report, and no error.
func (s *Service) Verify(ctx context.Context, caller Caller) (store.VerifyReport, error) {
	c, err := s.newOperatorCall(ctx, caller)
	if err != nil {
		return store.VerifyReport{}, err
	}
	return c.backend.store.Verify(ctx)
}

// Strategies names those that can be used, and the one that is.
type Strategies struct {
	Strategies []string `json:"strategies"`
	InUse      string   `json:"in_use"`
}

// Strategies starts each custom strategy to check it. The error tells of every one that is refused.
func (s *Service) Strategies(ctx context.Context, caller Caller) (Strategies, error) {
	c, err := s.newOperatorCall(ctx, caller)
	if err != nil {
		return Strategies{}, err
	}
	names, err := strategy.Check(ctx, c.loaded)
	names = append(names, config.StrategyCopyOnWrite, config.StrategyNone)
	slices.Sort(names)
	return Strategies{names, c.loaded.Config.Workspace.Strategy}, err
}
