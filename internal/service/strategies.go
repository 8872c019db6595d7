package service

import (
	"context"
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
		names, err := strategy.Check(ctx, c.loaded)
		names = append(names, config.StrategyCopyOnWrite, config.StrategyNone)
		slices.Sort(names)
		return Strategies{names, c.loaded.Config.Workspace.Strategy}, err
	})
}
