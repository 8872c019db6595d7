package sandbox

import (
	"context"

	"sandbox-mcp/internal/config"
)

// A Lookout is for one who asks again and again whether a stopped sandbox has been started.
type Lookout struct {
	manager *Manager
	ref     Ref
	gone    *entry // whose environment only a new build brings back
}

// Lookout returns a lookout, which is not safe for concurrent use.
func (m *Manager) Lookout(ref Ref) *Lookout { return &Lookout{manager: m, ref: ref} }

// Running starts nothing. Once an environment is gone, as a stopped pod is, it asks only the store.
func (l *Lookout) Running(ctx context.Context, cfg *config.Loaded) (bool, error) {
	id, err := l.manager.identify(cfg, l.ref)
	if err != nil {
		return false, err
	}
	e, err := l.manager.get(ctx, id)
	switch {
	case err != nil:
		return false, err
	case e == nil: // Its labels may still tell of it.
		info, err := l.manager.Inspect(ctx, cfg, l.ref)
		return info.Status == Running, err
	case e.Phase == dormant, l.gone != nil && l.gone.Build == e.Build:
		return false, nil
	}
	environments, err := l.manager.census().list(ctx, e.Engine)
	if err != nil {
		return false, err
	}
	for _, environment := range environments {
		if environment.ID == e.Key {
			return environment.Running, nil
		}
	}
	if e.Phase == ready {
		l.gone = e
	}
	return false, nil
}
