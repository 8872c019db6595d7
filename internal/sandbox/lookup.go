package sandbox

import (
	"context"
	"slices"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
)

func (m *Manager) identify(cfg *config.Loaded, ref Ref) (identity, error) {
	return m.connections.resolve(identity{ref.Tenant, Scope(cfg), ref.Name}), CheckName(ref.Name)
}

// lookUp returns a sandbox's record, or nil if the store has none. It takes no lock.
func (m *Manager) lookUp(ctx context.Context, cfg *config.Loaded, ref Ref) (identity, *record, error) {
	id, err := m.identify(cfg, ref)
	if err != nil {
		return id, nil, err
	}
	r, err := m.records.get(ctx, id)
	return id, r, err
}

// lockRecord takes a sandbox's lock and returns its record, with the limits and exclusions that hold now.
func (m *Manager) lockRecord(ctx context.Context, cfg *config.Loaded, id identity) (_ record, unlock func(), _ error) {
	unlock, err := m.records.lock(ctx, sandboxLock, id)
	if err != nil {
		return record{}, nil, err
	}
	r, err := m.records.get(ctx, id)
	if err == nil && r == nil {
		r, err = m.recoverRecord(ctx, cfg, id)
	}
	if err == nil && r.Located {
		_, err = m.keepEngine(ctx, r, m.engines.ofPool(cfg, config.Pool{Provider: r.Engine.Provider}))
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
func (m *Manager) keepEngine(ctx context.Context, r *record, found provider.Engine) (provider.Engine, error) {
	atOldAddress := found
	atOldAddress.Address = r.Engine.Address
	if r.Phase != ready || !r.Located || r.Engine == found || r.Engine != atOldAddress {
		return found, nil
	}
	list := m.engines.newListing()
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
	return found, m.records.put(ctx, *r)
}

// recordsInLabels returns the project's sandboxes as the labels of the environments in its pools describe them.
func (m *Manager) recordsInLabels(ctx context.Context, cfg *config.Loaded, list *listing) (found []record) {
	for _, pool := range poolsOf(cfg) {
		if pool.Provider == config.ProviderAuto {
			if pool.Provider, _ = m.engines.chooseAuto(ctx, cfg, pool); pool.Provider == "" {
				continue
			}
		}
		engine := m.engines.ofPool(cfg, pool)
		environments, _ := list.environments(ctx, engine) // The listing keeps the failure.
		for _, env := range environments {
			if r, ok := recordInLabels(env); ok && r.Key == env.ID && r.Scope == Scope(cfg) && CheckName(r.Name) == nil {
				// The labels do not say when it was last used, and it must not look idle.
				r.Phase, r.Engine, r.UsedAt = ready, engine, m.options.Now()
				found = append(found, r)
			}
		}
	}
	return found
}

// recoverRecord writes the record of a sandbox that has none, from its labels. The sandbox's lock is held.
func (m *Manager) recoverRecord(ctx context.Context, cfg *config.Loaded, id identity) (*record, error) {
	for _, r := range m.recordsInLabels(ctx, cfg, m.engines.newListing()) {
		if r.identity == id {
			return &r, m.records.put(ctx, r)
		}
	}
	return nil, notFound(id.Name)
}

// recoverAllRecords gives a record to each of the project's environments that has none.
func (m *Manager) recoverAllRecords(ctx context.Context, cfg *config.Loaded, list *listing) error {
	for _, r := range m.recordsInLabels(ctx, cfg, list) {
		known, err := m.records.get(ctx, r.identity)
		if err != nil {
			return err
		}
		if known != nil {
			continue
		}
		unlock, err := m.records.tryLock(ctx, sandboxLock, r.identity)
		if err != nil {
			return err
		}
		if unlock == nil {
			continue
		}
		// It may have been destroyed since it was listed, so look again under the lock.
		if known, err := m.records.get(ctx, r.identity); err == nil && known == nil {
			_, _ = m.recoverRecord(ctx, cfg, r.identity) // Not finding it is no failure.
		}
		unlock()
	}
	return nil
}
