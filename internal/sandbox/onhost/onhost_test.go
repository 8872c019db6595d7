package onhost

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/testenv"
)

// The rest of this package is tested through the providers.

func TestRemoveTree(t *testing.T) {
	top, outside := filepath.Join(t.TempDir(), "top"), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(outside, "kept"), nil, 0o644))
	require.NoError(t, os.Mkdir(top, 0o755))
	dir, err := unix.Open(top, unix.O_RDONLY, 0)
	require.NoError(t, err)
	for depth := range 2500 { // Deeper than any path can name.
		require.NoError(t, unix.Mkdirat(dir, "d", 0o755))
		require.NoError(t, unix.Symlinkat(outside, dir, "link"))
		next, err := unix.Openat(dir, "d", unix.O_RDONLY, 0)
		require.NoError(t, err)
		require.NoError(t, unix.Fchmod(dir, []uint32{0, 0o500, 0o300}[depth%3]))
		require.NoError(t, unix.Close(dir))
		dir = next
	}
	require.NoError(t, unix.Close(dir))

	require.NoError(t, RemoveTree(top))
	assert.NoDirExists(t, top)
	assert.FileExists(t, filepath.Join(outside, "kept"))
	require.NoError(t, RemoveTree(top))
}

func TestAsOrdinaryUser(t *testing.T) { testenv.AsOrdinaryUser(t, "TestRemoveTree") }

func TestSweepTakesOnlyOldLeftovers(t *testing.T) {
	dir, old := t.TempDir(), time.Now().Add(-2*leftoverAge)
	for _, name := range []string{newPrefix + "old", trashPrefix + "old", "sandbox", newPrefix + "young"} {
		require.NoError(t, os.Mkdir(filepath.Join(dir, name), 0o700))
		if name != newPrefix+"young" {
			require.NoError(t, os.Chtimes(filepath.Join(dir, name), old, old))
		}
	}
	New(dir, nil).sweep()
	left, err := filepath.Glob(dir + "/*")
	require.NoError(t, err)
	assert.Equal(t, []string{filepath.Join(dir, newPrefix+"young"), filepath.Join(dir, "sandbox")}, left)
}

func TestHarmless(t *testing.T) {
	host := ParseVariables([]string{"LANG=C", "LC_TOKEN=x", "AWS_SECRET_ACCESS_KEY=x", "SSH_AUTH_SOCK=/x", "HTTPS_PROXY=x", "GOROOT=/go", "TERM="})
	assert.Equal(t, []string{"GOROOT=/go", "LANG=C", "PATH=" + defaultPath}, host.Harmless().Environ())
}

// A waiter starts processes that wait on their line, as a spare does.
type waiter struct{ Driver }

func (waiter) Command() (*exec.Cmd, error) {
	return exec.Command("/bin/sh", "-c", "read line <&3"), nil
}

func TestSpare(t *testing.T) {
	var c children
	start := func() {
		guest, err := spawn(waiter{})
		require.NoError(t, err)
		c.adopt(guest, waiter{})
	}
	await := func() (s *spare) {
		require.Eventually(t, func() bool {
			c.mutex.Lock()
			defer c.mutex.Unlock()
			s = c.spare
			return s != nil
		}, time.Minute, time.Millisecond)
		return s
	}
	start()
	assert.Nil(t, c.takeSpare(), "one start asks for no spare")

	start()
	assert.Same(t, await().child, func() *child { s := c.takeSpare(); defer s.kill(); return s }())

	start()
	await().mounts = "other"
	assert.Nil(t, c.takeSpare(), "its copy of the mounts is stale")

	start()
	dead := await()
	require.NoError(t, dead.cmd.Process.Kill())
	require.Eventually(t, func() bool { return !dead.silent() }, time.Minute, time.Millisecond)
	assert.Nil(t, c.takeSpare())

	start()
	last := await()
	c.close()
	assert.NotNil(t, last.cmd.ProcessState, "close ends the spare")
}
