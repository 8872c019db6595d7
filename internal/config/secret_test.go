package config

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestValuesToMask(t *testing.T) {
	t.Setenv("MADE_UP", "a-made-up-key")
	t.Setenv("AREA", "eu-west-1")
	t.Setenv("INHERITED_TOKEN", "from-the-shell")
	c := Config{
		Workspace: Workspace{
			Secrets: map[string]Secret{"A": {Env: "MADE_UP", Prefix: "Bearer "}, "B": {Env: "NO_SUCH_KEY"}, "PIN": Literal("1234")},
			Skills:  []Skill{{Headers: map[string]Secret{"Authorization": Literal("Bearer of-a-skill"), "Version": Literal("2")}}},
		},
		Bridge: Bridge{Servers: map[string]Server{"s": {
			URL: "https://me:in-an-address@host", Env: map[string]Secret{"REGION": {Env: "AREA"}, "API_KEY": Literal("of-a-server")},
		}}},
	}
	everywhere := []string{"a-made-up-key", "1234", "of-a-skill", "of-a-server"}
	assert.ElementsMatch(t, everywhere, c.ValuesToMask())
	assert.Subset(t, c.HostValuesToMask(), append(everywhere, "eu-west-1", "in-an-address", "from-the-shell"))
	assert.NotContains(t, c.HostValuesToMask(), "2")
}
