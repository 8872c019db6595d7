package service_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/service"
)

// The configuration lies below the providers and cannot ask them for their names, so it has a list of its own.
func TestTheConfigurationNamesEveryProvider(t *testing.T) {
	var schema struct {
		Properties struct{ Provider struct{ Enum []string } }
	}
	require.NoError(t, json.Unmarshal([]byte(config.Schema()), &schema))
	names := []string{config.ProviderAuto}
	for _, kind := range service.Providers {
		names = append(names, kind.Name)
	}
	assert.ElementsMatch(t, names, schema.Properties.Provider.Enum, "see providerNames in config/config.go")
}
