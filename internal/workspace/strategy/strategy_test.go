package strategy

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
)

// TestMain turns the test binary into a strategy that publishes the tools it is given, and answers badly.
func TestMain(m *testing.M) {
	if len(os.Args) < 2 || os.Args[1] != "publish" {
		os.Exit(m.Run())
	}
	s := server.NewMCPServer("faulty", "1")
	for _, name := range os.Args[2:] {
		s.AddTool(mcp.NewTool(name), func(context.Context, mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			if name == "commit" {
				os.Exit(1)
			}
			return mcp.NewToolResultText(`{"folder": "relative", "entries": [{}]}`), nil
		})
	}
	_ = server.ServeStdio(s)
}

func configured(t *testing.T, prefix string, commands map[string][]string) *config.Loaded {
	t.Helper()
	cfg := &config.Loaded{Config: config.Default(), Places: config.Places{Project: t.TempDir()}}
	cfg.Config.Strategies = config.Strategies{AllowedPrefixes: []string{prefix}, Custom: map[string]config.Strategy{}}
	for name, command := range commands {
		cfg.Config.Strategies.Custom[name] = config.Strategy{Command: command}
	}
	return cfg
}

func TestRegistryRefusals(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	allowed := filepath.Dir(self)
	link := filepath.Join(allowed, "link-out")
	require.NoError(t, os.Symlink("/bin/sh", link))
	defer os.Remove(link)
	whole := slices.Concat([]string{self, "publish"}, requiredTools)
	var registry Registry
	defer registry.Close()

	for _, c := range []struct {
		name, prefix string
		command      []string
		class        error
		words        string
	}{
		{"", allowed, whole, errs.InvalidArgument, "name"},
		{"empty", allowed, nil, errs.InvalidArgument, "no command"},
		{"outside", t.TempDir(), whole, errs.Denied, "allowed_prefixes"},
		{"longer name", allowed[:len(allowed)-1], whole, errs.Denied, "allowed_prefixes"},
		{"linked", allowed, []string{link}, errs.Denied, "allowed_prefixes"},
		{"absent", allowed, []string{filepath.Join(allowed, "absent")}, errs.Unavailable, "cannot be run"},
		{"partial", allowed, whole[:len(whole)-2], errs.InvalidArgument, "protocol mismatch: it lacks restore_checkpoint, cleanup"},
		{"silent", "/", []string{"true"}, errs.InvalidArgument, "does not speak MCP"},
	} {
		working, err := Check(t.Context(), configured(t, c.prefix, map[string][]string{c.name: c.command}))
		require.ErrorIs(t, err, c.class, c.name)
		require.ErrorContains(t, err, c.words)
		assert.Empty(t, working)
	}

	cfg := configured(t, allowed, map[string][]string{"faulty": whole})
	faulty, err := registry.Open(t.Context(), cfg, "faulty")
	require.NoError(t, err)
	again, err := registry.Open(t.Context(), cfg, "faulty")
	require.NoError(t, err)
	assert.Same(t, faulty, again)
	_, err = faulty.Diff(t.Context(), Ref{})
	require.ErrorContains(t, err, "needs a path")
	_, err = faulty.Create(t.Context(), CreateRequest{})
	require.ErrorContains(t, err, "absolute path")
	require.ErrorIs(t, faulty.Commit(t.Context(), Ref{}), errs.Unavailable)
	require.NoError(t, faulty.Rollback(t.Context(), Ref{}), "it is started again")
}

func TestARefKeepsItsStoredForm(t *testing.T) {
	ref := Ref{"id", "plan", "/folder", map[string]string{"a": "1"}}
	encoded, err := json.Marshal(ref)
	require.NoError(t, err)
	assert.JSONEq(t, `{"sandbox_id":"id","plan_id":"plan","folder":"/folder","metadata":{"a":"1"}}`, string(encoded))
}
