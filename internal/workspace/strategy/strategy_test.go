package strategy_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/strategy"
	"sandbox-mcp/internal/workspace/strategy/strategytest"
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
			return mcp.NewToolResultText(`{"folder": "relative"}`), nil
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

func TestTheWorktreeExample(t *testing.T) {
	program := filepath.Join(t.TempDir(), "worktree")
	out, err := exec.Command("go", "build", "-o", program, "../../../examples/worktree").CombinedOutput()
	require.NoError(t, err, "%s", out)
	strategytest.Run(t, func(t *testing.T, _ string) strategy.Strategy {
		var registry strategy.Registry
		t.Cleanup(func() { require.NoError(t, registry.Clear()) })
		require.NoError(t, registry.RegisterAll(t.Context(), configured(t, filepath.Dir(program), map[string][]string{"worktree": {program, t.TempDir()}})))
		s, err := registry.Get("worktree")
		require.NoError(t, err)
		return s
	})
}

func TestRegistryRefusals(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	allowed := filepath.Dir(self)
	link := filepath.Join(allowed, "link-out")
	require.NoError(t, os.Symlink("/bin/sh", link))
	defer os.Remove(link)
	whole := slices.Concat([]string{self, "publish"}, strategy.Operations())
	var registry strategy.Registry
	defer registry.Clear() //nolint:errcheck // It is checked below.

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
		err := registry.RegisterAll(t.Context(), configured(t, c.prefix, map[string][]string{c.name: c.command}))
		require.ErrorIs(t, err, c.class, c.name)
		require.ErrorContains(t, err, c.words)
	}
	assert.Empty(t, registry.List())

	var group sync.WaitGroup
	for i := range 3 {
		cfg := configured(t, allowed, map[string][]string{fmt.Sprint("s", i): whole})
		group.Go(func() { assert.NoError(t, registry.RegisterAll(t.Context(), cfg)) })
	}
	group.Wait()
	assert.Equal(t, []string{"s0", "s1", "s2"}, registry.List())

	faulty, err := registry.Get("s0")
	require.NoError(t, err)
	_, err = faulty.Write(t.Context(), strategy.Ref{}, "a", nil)
	require.ErrorContains(t, err, "needs a path")
	_, err = faulty.Create(t.Context(), strategy.CreateRequest{})
	require.ErrorContains(t, err, "absolute path")
	require.ErrorIs(t, faulty.Commit(t.Context(), strategy.Ref{}), errs.Unavailable)
	require.NoError(t, faulty.Rollback(t.Context(), strategy.Ref{}), "it is started again")

	require.NoError(t, registry.Clear())
	assert.False(t, registry.Has("s0"))
}

func TestARefSurvivesStorage(t *testing.T) {
	metadata := map[string]string{"a": "1"}
	ref := strategy.NewRef("id", "plan", "/folder", metadata)
	metadata["a"] = "changed"
	encoded, err := json.Marshal(ref)
	require.NoError(t, err)
	assert.JSONEq(t, `{"sandbox_id":"id","plan_id":"plan","folder":"/folder","metadata":{"a":"1"}}`, string(encoded))
	var decoded strategy.Ref
	require.NoError(t, json.Unmarshal(encoded, &decoded))
	assert.Equal(t, ref, decoded)
}
