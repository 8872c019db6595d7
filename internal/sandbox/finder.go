package sandbox

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
)

// A finder gets from the name that a caller gives to a sandbox's record.
type finder struct {
	records records
	engines *engines
	owner   *owner

	mu      sync.Mutex
	aliases map[identity]identity // the names that this run uses for those that another run has
}

func (f *finder) setAlias(id, alias identity) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.aliases[id] = alias
}

func (f *finder) resolve(id identity) identity {
	f.mu.Lock()
	defer f.mu.Unlock()
	return cmp.Or(f.aliases[id], id)
}

func (f *finder) identify(cfg *config.Loaded, ref Ref) (identity, error) {
	return f.resolve(identity{ref.Tenant, Scope(cfg), ref.Name}), CheckName(ref.Name)
}

// lookUp returns a sandbox's record, or nil if the store has none. It takes no lock.
func (f *finder) lookUp(ctx context.Context, cfg *config.Loaded, ref Ref) (identity, *record, error) {
	id, err := f.identify(cfg, ref)
	if err != nil {
		return id, nil, err
	}
	r, err := f.records.get(ctx, id)
	return id, r, err
}

// lockRecord takes a sandbox's lock and returns its record, with the limits and exclusions that hold now.
func (f *finder) lockRecord(ctx context.Context, cfg *config.Loaded, id identity) (_ record, unlock func(), _ error) {
	unlock, err := f.records.lock(ctx, sandboxLock, id)
	if err != nil {
		return record{}, nil, err
	}
	r, err := f.records.get(ctx, id)
	if err == nil && r == nil {
		r, err = f.owner.recoverRecord(ctx, cfg, id)
	}
	if err == nil && r.Located {
		_, err = f.keepEngine(ctx, r, f.engines.ofPool(cfg, config.Pool{Provider: r.Engine.Provider}))
	}
	if err != nil {
		unlock()
		return record{}, nil, err
	}
	return r.withRules(Rules(cfg)), unlock, nil
}

// keepEngine returns the engine to use for a sandbox whose pool has no address, where this process has found
// one. Another process may have found another, as with a different DOCKER_HOST. The sandbox stays on its
// recorded engine while that answers: a second environment elsewhere would leave the first to come back later,
// with old files. If the environment turns up at the found address, the engine has moved, and the record
// follows. The sandbox's lock is held.
func (f *finder) keepEngine(ctx context.Context, r *record, found provider.Engine) (provider.Engine, error) {
	atOldAddress := found
	atOldAddress.Address = r.Engine.Address
	if r.Phase != ready || !r.Located || r.Engine == found || r.Engine != atOldAddress {
		return found, nil
	}
	list := f.engines.newListing()
	if _, err := list.environments(ctx, r.Engine); err == nil {
		return r.Engine, nil
	}
	environments, _ := list.environments(ctx, found) // The engine's first use reports a failure.
	moved := slices.ContainsFunc(environments, func(env provider.Environment) bool {
		labelled, ok := recordInLabels(env)
		return ok && env.ID == r.Key && labelled.CreatedAt.Equal(r.CreatedAt)
	})
	if !moved {
		return found, nil
	}
	r.Engine = found
	return found, f.records.put(ctx, *r)
}
