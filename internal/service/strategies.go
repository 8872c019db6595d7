package service

import (
	"context"
	"errors"

	"sandbox-mcp/internal/workspace/strategy"
	"sandbox-mcp/internal/workspace/strategy/builtin"
)

// Strategies names those that can be used, and the one that is.
type Strategies struct {
	Strategies []string `json:"strategies"`
	InUse      string   `json:"in_use"`
}

// Strategies starts each custom strategy to check it. The error tells of every one that is refused.
func (s *Service) Strategies(ctx context.Context, caller Caller) (Strategies, error) {
	return operate(ctx, s, caller, func(c *call) (Strategies, error) {
		var registry strategy.Registry
		err := errors.Join(builtin.Register(&registry, c.backend.manager, c.loaded), registry.RegisterAll(ctx, c.loaded))
		result := Strategies{registry.List(), c.loaded.Config.Workspace.Strategy}
		return result, errors.Join(err, registry.Clear())
	})
}
