package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/cli/launch"
	"sandbox-mcp/internal/cli/launch/claude/relay"
)

// Starlark's interpreter reserves 4 GB of address space as it initialises, and prints a warning if it cannot.
func TestTheProgramHasNoStarlarkInterpreter(t *testing.T) {
	assert.NotContains(t, dependencies(t, "."), "go.starlark.net/starlark")
}

func TestTheRelayRunsBeforeTheSlowInitialisers(t *testing.T) {
	program, err := os.Executable()
	require.NoError(t, err)
	link := filepath.Join(t.TempDir(), relay.ShellName)
	require.NoError(t, os.Symlink(program, link))
	command := exec.Command(link, "true")
	command.Env = []string{"GODEBUG=inittrace=1"}
	out, _ := command.CombinedOutput()
	assert.Equal(t, relay.ExitNotRun, command.ProcessState.ExitCode())
	assert.Contains(t, string(out), "init os @")
	assert.NotContains(t, string(out), "jsonschema")
	assert.Equal(t, launch.SecretVariable, relay.SecretVariable)
}
