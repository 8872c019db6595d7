package e2e_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

// fakeCodex runs its last argument as a shell line, once it has answered what run asks first.
const fakeCodex = `#!/bin/sh
for line; do :; done
PATH=/usr/bin:/bin
case $line in
--version) echo 9.0.0 ;;
app-server) echo '{"id":2,"result":{"data":[{"hooks":[{"source":"sessionFlags","tool":"sandbox_permission"}]}]}}' ;;
*) eval "$line" ;;
esac
`

// harnessWorld has [fakeCodex], and no other harness.
func harnessWorld(t *testing.T, yaml string) *e2e.World {
	w := world(t)
	require.NoError(t, os.Chmod(w.Put("bin/codex", fakeCodex), 0o755))
	w.Put("AGENTS.md", "The repository's own.\n")
	w.Configure("workspace: {instructions: Be brief., env: {PATH: /workspace/bin}}\n" + yaml)
	return w
}

func TestRunPassesStreamsAndExitCodeThrough(t *testing.T) {
	w := harnessWorld(t, "policy: {default: deny}")
	command := w.Command(t.Context(), "run", "codex", "--", "cat ~/.codex/AGENTS.md AGENTS.md -; echo x > made; exit 7")
	var stderr strings.Builder
	command.Stdin, command.Stderr = strings.NewReader("piped\n"), &stderr
	stdout, _ := command.Output()
	assert.Equal(t, 7, command.ProcessState.ExitCode(), stderr.String())
	assert.Equal(t, "Be brief.\nThe repository's own.\npiped\n", string(stdout))
	assert.Contains(t, stderr.String(), "1 change to apply:\nadded     made\n")

	_, rest, _ := strings.Cut(stderr.String(), "Undo this run with `sandbox-mcp ")
	undo, _, _ := strings.Cut(rest, "`")
	w.Run(strings.Fields(undo)...)
	assert.Empty(t, w.Run("diff"))
}

func TestRunSaysFirstThatThereIsNoKey(t *testing.T) {
	w := harnessWorld(t, "")
	assert.Regexp(t, "(?s)OPENAI_API_KEY.*`sandbox-mcp with codex`.*started", w.Try("run", "codex", "--", "echo started >&2").Stderr)
}

func TestRunEndsWhatTheHarnessLeftBehind(t *testing.T) {
	w, sleep := harnessWorld(t, "lifecycle: {policy: persistent}"), e2e.UniqueSleep()
	var result e2e.Result
	require.NoError(t, json.Unmarshal([]byte(w.Run("run", "--json", "codex", "--", "setsid "+sleep+" & echo x | tee made")), &result))
	assert.Equal(t, "x\n", result.Stdout)
	assert.Equal(t, map[string]string{"made": "added"}, result.Changes())
	assert.NotEmpty(t, result.Checkpoint)
	w.Await("the child ends", func() bool { return !e2e.Running(sleep) })
}

func TestRunInterrupted(t *testing.T) {
	w, sleep, child := harnessWorld(t, "lifecycle: {policy: persistent}"), e2e.UniqueSleep(), e2e.UniqueSleep()
	command := w.Command(t.Context(), "run", "codex", "--", "trap '' INT TERM HUP; echo x > made; setsid "+child+" & "+sleep)
	var stderr strings.Builder
	command.Stderr = &stderr
	require.NoError(t, command.Start())
	w.Await("the harness starts", func() bool { return e2e.Running(sleep) && e2e.Running(child) })
	require.NoError(t, command.Process.Signal(os.Interrupt))
	require.Error(t, command.Wait())
	assert.Equal(t, 130, command.ProcessState.ExitCode())
	assert.False(t, e2e.Running(sleep) || e2e.Running(child))
	assert.Contains(t, stderr.String(), "added     made")
	assert.Contains(t, w.Run("history"), "run: codex")
}

func TestRunCheckpointsWhileTheHarnessWorks(t *testing.T) {
	w := harnessWorld(t, "")
	command := w.Command(t.Context(), "run", "codex", "--", "echo x > made; echo ready; cat")
	stdin, err := command.StdinPipe()
	require.NoError(t, err)
	stdout, err := command.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, command.Start())
	_, err = stdout.Read(make([]byte, 100))
	require.NoError(t, err)
	w.Await("a checkpoint", func() bool { return strings.Contains(w.Run("history"), "run: codex") })
	require.NoError(t, stdin.Close())
	require.NoError(t, command.Wait())
}

func TestRunRefusals(t *testing.T) {
	w := harnessWorld(t, "")
	refused := func(want string, args ...string) {
		t.Helper()
		exit := w.Try(append([]string{"run"}, args...)...)
		assert.Equal(t, 125, exit.Code)
		assert.Contains(t, exit.Stderr, want)
	}
	refused("npm install -g opencode-ai", "opencode")
	refused("claude, codex, opencode", "vim")
	refused("name a harness")
	refused("put -- between", "codex", "exec")
	refused("at most 1h", "codex", "--approval-wait", "2h")

	w.Configure("provider: local")
	refused("shares your home folder", "codex")
	assert.NoDirExists(t, filepath.Join(w.Home, ".codex"))
}
