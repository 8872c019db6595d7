package clients

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

const clientsVariable = "TEST_CLIENTS"

func TestMain(m *testing.M) {
	if os.Getenv(clientsVariable) != "" {
		testenv.GoOffline()
	}
	m.Run()
}

// A world is a project with a failing check, on a machine that has the clients and no network.
type world struct {
	*e2e.World
	t        testing.TB
	programs string
}

func newWorld(t *testing.T) world {
	t.Helper()
	t.Parallel()
	return newSerialWorld(t)
}

func newSerialWorld(t testing.TB) world {
	t.Helper()
	w := world{t: t, programs: testenv.NeedEnv(t, clientsVariable)}
	testenv.NeedOffline(t)
	// PATH must never fall through to another copy.
	for _, name := range []string{"claude", "codex"} {
		_, err := os.Stat(filepath.Join(w.programs, name))
		require.NoError(t, err, "run .ci/clients.sh")
	}
	w.World = e2e.New(t)
	w.Env = slices.DeleteFunc(w.Env, func(variable string) bool { return strings.HasPrefix(variable, "PATH=") })
	w.Env = append(w.Env, "PATH="+w.programs+":/usr/bin:/bin")
	w.Put("answer.txt", "41\n")
	w.Put("check.sh", "test \"$(cat answer.txt)\" = 42 && echo check-passed || { echo check-failed; exit 1; }\n")
	w.Commit("Start")
	return w
}

// client runs one of the installed programs on the host, with nothing to read, and returns its output.
func (w world) client(env []string, name string, args ...string) string {
	w.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), e2e.Timeout)
	defer cancel()
	var stderr strings.Builder
	command := exec.CommandContext(ctx, filepath.Join(w.programs, name), args...)
	command.Dir, command.Env, command.Stderr, command.WaitDelay = w.Dir, slices.Concat(w.Env, env), &stderr, e2e.Timeout
	output, err := command.Output()
	require.NoError(w.t, err, "%s\n%s", output, &stderr)
	return string(output)
}
