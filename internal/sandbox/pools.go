package sandbox

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	recordstore "sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

// DefaultPool is the name of the one pool that there is if the configuration names none.
const DefaultPool = "default"

func poolsOf(cfg *config.Loaded) []config.Pool {
	pools := slices.Clone(cfg.Config.Pools)
	if len(pools) == 0 {
		pools = []config.Pool{{Name: DefaultPool}}
	}
	for i := range pools {
		pools[i].Provider = cmp.Or(pools[i].Provider, cfg.Config.Provider)
	}
	return pools
}

// findPool returns the default pool for an empty name.
func findPool(cfg *config.Loaded, name string) (config.Pool, error) {
	var names []string
	for _, pool := range poolsOf(cfg) {
		if name == "" || name == pool.Name {
			return pool, nil
		}
		names = append(names, pool.Name)
	}
	return config.Pool{}, errs.NotFound.Errorf("there is no pool %q; the pools are %s", name, strings.Join(names, ", "))
}

// chooseAuto returns the name of the first candidate for provider: auto that works here.
func (es *engines) chooseAuto(ctx context.Context, cfg *config.Loaded, pool config.Pool) (string, error) {
	var reasons []string
	for _, kind := range es.kinds {
		if !kind.Properties.Auto {
			continue
		}
		pool.Provider = kind.Name
		p, err := es.open(es.ofPool(cfg, pool))
		if err == nil {
			err = p.Check(ctx, provider.Spec{Image: cfg.Config.Image})
		}
		if err == nil {
			return kind.Name, nil
		}
		reasons = append(reasons, kind.Name+": "+err.Error())
	}
	return "", errs.Unavailable.Errorf("no provider can isolate a sandbox here, so nothing was run.\n%s", strings.Join(reasons, "\n"))
}

// inSomePool reports whether a pool of the configuration still leads to a sandbox's engine.
func (es *engines) inSomePool(cfg *config.Loaded, r record) bool {
	return slices.ContainsFunc(poolsOf(cfg), func(pool config.Pool) bool {
		if pool.Provider == config.ProviderAuto && r.Auto {
			pool.Provider = r.Engine.Provider
		}
		return es.ofPool(cfg, pool) == r.Engine
	})
}

// A Pool is a named place to run sandboxes, with how many it holds, of every project and tenant.
type Pool struct {
	config.Pool
	Sandboxes int
}

// Pools lists the pools, the default first. It connects to none.
func (m *Manager) Pools(ctx context.Context, cfg *config.Loaded) ([]Pool, error) {
	all, err := m.records.table().ListAll(ctx)
	if err != nil {
		return nil, err
	}
	var pools []Pool
	for _, pool := range poolsOf(cfg) {
		total, _ := countInPool(all, pool.Name, identity{})
		pools = append(pools, Pool{pool, total})
	}
	return pools, nil
}

// countInPool counts the environments in a pool, leaving out one sandbox, and how many of them its tenant has.
func countInPool(all []record, pool string, except identity) (total, ofTenant int) {
	for _, r := range all {
		if r.Pool == pool && r.Phase != evicted && r.identity != except {
			total++
			if r.Tenant == except.Tenant {
				ofTenant++
			}
		}
	}
	return total, ofTenant
}

// reserve writes the record of an environment that is about to be made, if its pool has room.
func (rs records) reserve(ctx context.Context, cfg *config.Loaded, r record) error {
	pool, err := findPool(cfg, r.Pool)
	if err != nil {
		return err
	}
	if pool.MaxTotal == 0 && pool.MaxPerUser == 0 {
		return rs.put(ctx, r)
	}
	unlock, err := rs.store.Records().Lock(ctx, "pool/"+pool.Name, recordstore.Exclusive)
	if err != nil {
		return err
	}
	defer unlock()
	all, err := rs.table().ListAll(ctx)
	if err != nil {
		return err
	}
	switch total, ofTenant := countInPool(all, pool.Name, r.identity); {
	case pool.MaxTotal > 0 && total >= pool.MaxTotal:
		return errs.LimitExceeded.Errorf("the pool %q is full (max_total is %d, over all projects); destroy a sandbox, or choose another pool", pool.Name, pool.MaxTotal)
	case pool.MaxPerUser > 0 && ofTenant >= pool.MaxPerUser:
		return errs.LimitExceeded.Errorf("you have all the sandboxes that the pool %q allows (max_per_user is %d); destroy one, or choose another pool", pool.Name, pool.MaxPerUser)
	}
	return rs.put(ctx, r)
}
