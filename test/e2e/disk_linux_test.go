package e2e_test

import (
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// ownMounts gives the test's goroutine, and the programs that it starts, a mount namespace of their own.
func ownMounts(t *testing.T) {
	t.Helper()
	testenv.NeedRoot(t)
	runtime.LockOSThread() // for good, so that the thread ends with the test
	require.NoError(t, unix.Unshare(unix.CLONE_NEWNS))
	require.NoError(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
}

// smallDisk puts a folder on a file system of 16 MiB. Call [ownMounts] first.
func smallDisk(t *testing.T, w *e2e.World, folder string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(folder, 0o700))
	require.NoError(t, unix.Mount("tmpfs", folder, "tmpfs", 0, "size=16m"))
	t.Cleanup(func() {
		w.Try("rm", "--force")
		assert.NoError(t, unix.Unmount(folder, unix.MNT_DETACH))
	})
}

// fillDisk leaves no room on a folder's file system, until its result is called.
func fillDisk(t *testing.T, folder string) (free func()) {
	t.Helper()
	filler := filepath.Join(folder, "filler")
	require.ErrorIs(t, os.WriteFile(filler, make([]byte, 17<<20), 0o600), unix.ENOSPC)
	return func() { require.NoError(t, os.Remove(filler)) }
}

func smallState(t *testing.T) *e2e.World {
	t.Helper()
	w := world(t)
	ownMounts(t)
	smallDisk(t, w, w.State)
	w.Configure(e2e.OpenPolicy)
	w.Put("a.txt", "one\n")
	return w
}

func TestAFullStateDiskDamagesNothing(t *testing.T) {
	w := smallState(t)
	c := w.Serve()
	c.Sh("head -c 500000 /dev/urandom > data")
	first, before := c.Call("snapshot", nil).Checkpoint, c.Sh(listing)
	c.Sh("rm data; echo two > a.txt")
	after := c.Sh(listing)

	free := fillDisk(t, w.State)
	c.Try("write", args{"path": "a.txt", "content": strings.Repeat("x", 100_000)}).Refused(t, "unavailable", "space")
	c.Try("restore", args{"checkpoint": first}).Refused(t, "unavailable", "space")
	c.Try("sandbox", args{"action": "fork", "name": "other"}).Refused(t, "unavailable", "space")
	free()

	assert.Equal(t, after, c.Sh(listing))
	assert.Len(t, c.Call("sandbox", args{"action": "list"}).Sandboxes, 1)
	c.Call("restore", args{"checkpoint": first})
	assert.Equal(t, before, c.Sh(listing))
	w.Run("verify")
}

func TestASandboxThatFilledTheDiskCanMakeRoom(t *testing.T) {
	const flood = "head -c 20000000 /dev/urandom > flood"
	w := smallState(t)
	c := w.Serve()
	assert.Contains(t, c.Exec(flood).Text, "No checkpoint was taken")
	c.Try("snapshot", nil).Refused(t, "unavailable", "space")
	assert.NotEmpty(t, c.Exec("rm flood; echo two > a.txt").Checkpoint)

	c.Exec(flood)
	c.Process.Close()
	w.Run("rm", "--force")
	w.Run("gc", "--grace", "0s")
	assert.Equal(t, "one\n", w.Run("exec", "--", "cat a.txt"))
	w.Run("verify")
}

func TestAServerThatStartsOnABadDiskRecovers(t *testing.T) {
	w := smallState(t)
	w.Run("exec", "--", "echo two > a.txt")
	w.Run("stop")

	free := fillDisk(t, w.State)
	c := w.Serve()
	c.Try("exec", args{"command": "true"}).Refused(t, "unavailable", "space")
	free()
	require.NoError(t, unix.Mount("", w.State, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	c.Try("exec", args{"command": "true"}).Refused(t, "unavailable", "writable")
	assert.Contains(t, w.Try("snapshot").Stderr, "writable")
	require.NoError(t, unix.Mount("", w.State, "", unix.MS_REMOUNT|unix.MS_BIND, ""))

	assert.Equal(t, "two\n", c.Sh("cat a.txt"))
	w.Run("verify")
}

func TestAnApplyThatDoesNotFitWritesNothing(t *testing.T) {
	w := world(t)
	ownMounts(t)
	smallDisk(t, w, w.Project)
	w.Configure(e2e.OpenPolicy)
	w.Put("a.txt", "one\n")
	c := w.Serve()
	c.Sh("echo two > a.txt; head -c 17000000 /dev/urandom > z")
	before := w.Fingerprint(".")
	c.Try("apply", nil).Refused(t, "unavailable", "space")
	assert.Equal(t, before, w.Fingerprint("."))
	c.Sh("rm z")
	c.Call("apply", nil)
	assert.Equal(t, "two\n", w.Get("a.txt"))
}
