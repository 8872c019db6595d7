package sandbox

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/store/record"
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

// A Pool is a named place to run sandboxes, with how many it holds, of every project and tenant.
type Pool struct {
	config.Pool
	Sandboxes int
}

// Pools lists the pools, the default first. It connects to none.
func (m *Manager) Pools(ctx context.Context, cfg *config.Loaded) ([]Pool, error) {
	all, err := m.entries().ListAll(ctx)
	if err != nil {
		return nil, err
	}
	var pools []Pool
	for _, pool := range poolsOf(cfg) {
		total, _ := occupancy(all, pool.Name, identity{})
		pools = append(pools, Pool{pool, total})
	}
	return pools, nil
}

// occupancy counts a pool's sandboxes other than one, and those of that one's user.
func occupancy(all []entry, pool string, but identity) (total, users int) {
	for _, e := range all {
		if e.Pool == pool && e.Phase != dormant && e.identity != but {
			total++
			if e.Tenant == but.Tenant {
				users++
			}
		}
	}
	return total, users
}

// reserve records an environment that is about to be made, if its pool has room.
func (m *Manager) reserve(ctx context.Context, cfg *config.Loaded, e entry) error {
	pool, err := findPool(cfg, e.Pool)
	if err != nil {
		return err
	}
	if pool.MaxTotal == 0 && pool.MaxPerUser == 0 {
		return m.put(ctx, e)
	}
	unlock, err := m.options.Store.Records().Lock(ctx, "pool/"+pool.Name, record.Exclusive)
	if err != nil {
		return err
	}
	defer unlock()
	all, err := m.entries().ListAll(ctx)
	if err != nil {
		return err
	}
	switch total, users := occupancy(all, pool.Name, e.identity); {
	case pool.MaxTotal > 0 && total >= pool.MaxTotal:
		return errs.LimitExceeded.Errorf("the pool %q is full (max_total is %d, over all projects); destroy a sandbox, or choose another pool", pool.Name, pool.MaxTotal)
	case pool.MaxPerUser > 0 && users >= pool.MaxPerUser:
		return errs.LimitExceeded.Errorf("you have all the sandboxes that the pool %q allows (max_per_user is %d); destroy one, or choose another pool", pool.Name, pool.MaxPerUser)
	}
	return m.put(ctx, e)
}
