package cli

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"sandbox-mcp/internal/config"
)

func TestProvidersToExamine(t *testing.T) {
	// A star marks a candidate.
	names := func(provider string, pools ...config.Pool) (all []string) {
		for _, p := range providersToExamine(&config.Loaded{Config: config.Config{Provider: provider, Pools: pools}}) {
			if p.Candidate {
				p.Name += "*"
			}
			all = append(all, p.Name)
		}
		return all
	}
	assert.Equal(t, []string{"native*", "docker*", "local"}, names("auto"))
	assert.Equal(t, []string{"native", "docker", "kubernetes*", "local"}, names("kubernetes"))
	assert.Equal(t, []string{"native", "docker", "local*", "pool far"},
		names("auto", config.Pool{Name: "near", Provider: "local"}, config.Pool{Name: "far", Provider: "docker"}))
}
