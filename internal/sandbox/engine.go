package sandbox

import (
	"context"
	"encoding/json"
	"slices"

	"sandbox-mcp/internal/config"
)

// Located is a [Provider] that, given no address, takes one from the surroundings of this process.
type Located interface {
	// Address returns what reaches the same engine from any other process.
	Address() string
}

// engineOf returns a pool's engine, as this process finds it.
func (m *Manager) engineOf(cfg *config.Loaded, pool config.Pool) Engine {
	engine := Engine{Provider: pool.Provider}
	switch pool.Provider {
	case config.ProviderDocker:
		engine.Address, engine.Runtime = pool.Address, cfg.Config.Runtime
	case config.ProviderKubernetes:
		engine.Address, engine.Kubernetes = pool.Address, cfg.Config.Kubernetes
	default:
		return engine
	}
	if engine.Address != "" {
		return engine
	}
	provider, _ := m.provider(engine) // Its first use reports the failure.
	if located, ok := provider.(Located); ok {
		engine.Address = located.Address()
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.providers[engine] == nil {
			m.providers[engine] = provider // Its errors say where the address came from.
		}
	}
	return engine
}

// settle returns the engine for a sandbox whose pool leads this process to found. An environment stays
// on the engine that was found for it: a second one elsewhere would leave the first to come back later,
// with old files. If that engine has another address now, the entry follows. The lock is held.
func (m *Manager) settle(ctx context.Context, e *entry, found Engine) (Engine, error) {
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
	if !slices.ContainsFunc(environments, func(env Environment) bool {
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
