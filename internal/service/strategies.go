package service

import (
	"context"
	"errors"
	"slices"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/workspace/strategy"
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
		err := registry.RegisterAll(ctx, c.loaded)
		names := append(registry.List(), config.StrategyCopyOnWrite, config.StrategyNone)
		slices.Sort(names)
		result := Strategies{names, c.loaded.Config.Workspace.Strategy}
		return result, errors.Join(err, registry.Clear())
	})
}
