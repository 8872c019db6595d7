package codex

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestArguments(t *testing.T) {
	settings := slices.Concat(fixedSettings(), questionSettings(t.TempDir(), "/"), mcpServers{ownName: "sandbox"}.settings("http://127.0.0.1:1/mcp"))
	check := func(line string) error {
		parsed, err := parseArguments(strings.Fields(line))
		if err != nil {
			return err
		}
		return parsed.checkSettings(settings)
	}
	for _, line := range []string{
		"", "exec go", "resume --last", "-m sandbox exec queue", "exec -- --remote", "-s danger-full-access", "-c model=x -p work",
		"-c mcp_servers.sandbox_two.enabled=false", "--enable memories",
	} {
		require.NoError(t, check(line), line)
	}
	for line, want := range map[string]string{
		"--remote=unix://":                          "--remote",
		"exec --cloud go":                           "--cloud",
		"--worktree":                                "--sandbox NAME",
		"-C/elsewhere":                              "change to that folder",
		"-m x sandbox ls":                           "codex sandbox",
		"exec --approve-for-me":                     "only you",
		"-s read-only":                              "-s read-only",
		"-cmcp_servers.sandbox.required=false":      "mcp_servers.sandbox is set for you",
		"exec --config=mcp_servers={}":              "mcp_servers.sandbox is set for you",
		"--enable skill_mcp_dependency_install":     "is set for you",
		`-c "approval_policy".granular.rules=false`: "approval_policy is set for you",
	} {
		assert.ErrorContains(t, check(line), want, line)
	}
}

func TestThePolicyGetsTheBareCommand(t *testing.T) {
	assert.Equal(t, "make test", startRequest{Argv: []string{"/bin/bash", "-lc", "make test"}}.line())
	assert.Equal(t, "zsh -c 'make test'", startRequest{Argv: []string{"zsh", "-c", "make test"}}.line())
}

func TestVariablesOfTheHostStayThere(t *testing.T) {
	request := startRequest{Env: map[string]string{"PAGER": "cat", "OPENAI_API_KEY": "made-up", "PATH": "/opt/bin"}}
	request.EnvPolicy.Set = map[string]string{"MINE": "1"}
	assert.Equal(t, map[string]string{"PAGER": "cat", "MINE": "1"}, request.clientEnv())
}
