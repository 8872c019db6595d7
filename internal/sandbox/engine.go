package sandbox

import (
	"context"
	"encoding/json"
	"slices"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
)

// engineOf returns a pool's engine, as this process finds it.
func (m *Manager) engineOf(cfg *config.Loaded, pool config.Pool) provider.Engine {
	kind := m.options.Providers.Get(pool.Provider)
	engine := kind.EngineAt(&cfg.Config, pool.Address)
	if kind.Engine == nil || engine.Address != "" {
		return engine
	}
	p, _ := m.provider(engine) // Its first use reports the failure.
	if p != nil {
		engine.Address = p.Address()
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.providers[engine] == nil {
			m.providers[engine] = p // Its errors say where the address came from.
		}
	}
	return engine
}

// settle returns the engine for a sandbox whose pool leads this process to found. An environment stays
// on the engine that was found for it: a second one elsewhere would leave the first to come back later,
// with old files. If that engine has another address now, the entry follows. The lock is held.
func (m *Manager) settle(ctx context.Context, e *entry, found provider.Engine) (provider.Engine, error) {
	there := found
	there.Address = e.Engine.Address
	if e.Phase != ready || !e.Located || e.Engine == found || e.Engine != there {
		return found, nil
	}
	c := m.census()
	if _, err := c.list(ctx, e.Engine); err == nil {
		return e.Engine, nil
	}
	environments, _ := c.list(ctx, found)
	if !slices.ContainsFunc(environments, func(env provider.Environment) bool {
		var made entry
		return env.ID == e.Key && json.Unmarshal([]byte(env.Labels[labelEntry]), &made) == nil && made.CreatedAt.Equal(e.CreatedAt)
	}) {
		return found, nil
	}
	e.Engine = found
	return found, m.put(ctx, *e)
}

// configured reports whether a pool still leads to a sandbox's engine.
func (m *Manager) configured(cfg *config.Loaded, e entry) bool {
	return slices.ContainsFunc(poolsOf(cfg), func(pool config.Pool) bool {
		if pool.Provider == config.ProviderAuto && e.Auto {
			pool.Provider = e.Engine.Provider
		}
		return m.engineOf(cfg, pool) == e.Engine
	})
}
