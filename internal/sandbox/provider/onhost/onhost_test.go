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

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/test/testenv"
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

func TestSweepTakesOnlyWhatHasLostItsProcess(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{newPrefix + "a", trashPrefix + "b", "sandbox"} {
		require.NoError(t, os.Mkdir(filepath.Join(dir, name), 0o700))
	}
	left := func() []string {
		New(dir, nil).sweep()
		names, err := filepath.Glob(dir + "/*")
		require.NoError(t, err)
		return names
	}
	release := New(dir, nil).blockSweeps()
	assert.Len(t, left(), 3)
	release()
	assert.Equal(t, []string{filepath.Join(dir, "sandbox")}, left())
}

// A talker starts processes that run a script, and then wait for their line to be closed.
type talker struct {
	Driver
	script string
}

func (d talker) Command() (*exec.Cmd, error) {
	return exec.Command("/bin/sh", "-c", "cat <&3 >/dev/null; "+d.script), nil
}

func (talker) Settings(Folder, provider.Spec, int) (any, []*os.File, error) { return 0, nil, nil }

func TestStrayOutputOfAStartingGuest(t *testing.T) {
	start := func(script string) error {
		e := New(t.TempDir(), talker{script: script})
		c, err := spawn(e.driver)
		require.NoError(t, err)
		defer c.kill()
		return e.assign(t.Context(), c, Folder(t.TempDir()), provider.Spec{})
	}
	const ready = `printf '\0' >&3; exec sleep 200`
	require.NoError(t, start("echo 'warning: something' >&2; "+ready))
	require.NoError(t, start("seq 100000 >&2; "+ready))
	require.ErrorContains(t, start("printf '\nno such folder\n' >&2"), "no such folder")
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
