package builtin_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/sandboxtest"
	"sandbox-mcp/internal/workspace/strategy"
	"sandbox-mcp/internal/workspace/strategy/builtin"
	"sandbox-mcp/internal/workspace/strategy/strategytest"
)

func TestConformance(t *testing.T) {
	for _, name := range []string{config.StrategyCopyOnWrite, config.StrategyNone} {
		t.Run(name, func(t *testing.T) {
			strategytest.Run(t, func(t *testing.T, project string) strategy.Strategy {
				site := sandboxtest.New(t, project)
				var registry strategy.Registry
				require.NoError(t, builtin.Register(&registry, site.Manager(sandbox.Options{}), site.Config("")))
				s, err := registry.Get(name)
				require.NoError(t, err)
				return s
			})
		})
	}
}
