package native

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
)

// It also runs as an ordinary user, who has no cgroup.
func TestInsidePIDLimit(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	if os.Geteuid() != 0 {
		assert.Regexp(t, `^\d+\n$`, m.start().Sh("ulimit -Hu"), "there is one by default")
		m = newMachine(t)
	}
	m.spec.Resources.PIDs = 64
	box := m.start()
	assert.EqualValues(t, 64, box.Info().Limits.PIDs)
	assert.Empty(t, box.Try("echo 'fork: Resource temporarily unavailable'").Limits, "words alone prove nothing")
	result, err := wire.Exec.Call(t.Context(), box.Session, wire.ExecRequest{Argv: []string{"sh", "-c", "for n in $(seq 100); do sleep 600 & done"}})
	require.NoError(t, err)
	assert.NotZero(t, result.ExitCode)
	assert.Regexp(t, "PID limit of 64.*resources.pids", strings.Join(result.Limits, "\n"))
}
