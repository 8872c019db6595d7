package secrets

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
)

type named = map[string]config.Secret

func TestWhatIsMaskedWhere(t *testing.T) {
	t.Setenv("MADE_UP", "a-made-up-key")
	t.Setenv("AREA", "eu-west-1")
	t.Setenv("INHERITED_TOKEN", "from-the-shell")
	loaded := &config.Loaded{Config: config.Config{
		Workspace: config.Workspace{
			Secrets: named{"A": {Env: "MADE_UP", Prefix: "Bearer "}, "B": {Env: "NO_SUCH_KEY"}, "PIN": config.Literal("1234")},
			Skills:  []config.Skill{{Headers: named{"Authorization": config.Literal("Bearer of-a-skill"), "Version": config.Literal("2")}}},
		},
		Bridge: config.Bridge{Servers: map[string]config.Server{"s": {
			URL: "https://me:in-an-address@host", Env: named{"REGION": {Env: "AREA"}, "API_KEY": config.Literal("of-a-server")},
		}}},
	}}
	const all = "a-made-up-key 1234 of-a-skill of-a-server | eu-west-1 in-an-address from-the-shell | 2"
	var list List
	assert.Equal(t, "*** *** *** *** | eu-west-1 in-an-address from-the-shell | 2", list.ForRecords(loaded).Mask(all))
	assert.Equal(t, "*** *** *** *** | *** *** *** | 2", list.ForHost(loaded).Mask(all))
}

func TestAMaskerIsBuiltAgainOnlyAfterAChange(t *testing.T) {
	file := filepath.Join(t.TempDir(), "token")
	require.NoError(t, os.WriteFile(file, []byte("first"), 0o600))
	loaded := &config.Loaded{Config: config.Config{Workspace: config.Workspace{Secrets: named{"TOKEN": {File: file}}}}}
	const all = "first second dotenv"
	var list List
	masker := list.ForRecords(loaded)
	assert.Equal(t, "*** second dotenv", masker.Mask(all))
	assert.Same(t, masker, list.ForRecords(loaded))

	require.NoError(t, os.WriteFile(file, []byte("second"), 0o600))
	assert.Equal(t, "*** *** dotenv", list.ForRecords(loaded).Mask(all))

	list.AddProjectEnv([]string{"dotenv"})
	masker = list.ForRecords(loaded)
	assert.Equal(t, "*** *** ***", masker.Mask(all))
	list.AddProjectEnv([]string{"dotenv"})
	assert.Same(t, masker, list.ForRecords(loaded))

	for _, workspace := range []config.Workspace{{ShowEnvSecrets: true}, {Strategy: config.StrategyNone}} {
		assert.Equal(t, "*** *** dotenv", list.ForRecords(&config.Loaded{Config: config.Config{Workspace: workspace}}).Mask(all))
	}
}

func TestFormerSecretsAreBounded(t *testing.T) {
	var history History
	var kept []string
	for i := range 2 * maxFormer {
		kept = history.Add([]string{"steady", strconv.Itoa(i)})
	}
	assert.Len(t, kept, 2+maxFormer)
	assert.Subset(t, kept, []string{"steady", strconv.Itoa(maxFormer - 1)})
	assert.NotContains(t, kept, strconv.Itoa(maxFormer-2))

	for i := range 4 {
		kept = history.Add([]string{strings.Repeat(strconv.Itoa(i), maxFormerBytes/2)})
	}
	assert.Len(t, kept, 3)
}
