package store

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

func TestFullAndReadOnlyDisk(t *testing.T) {
	options, _, ok := inChild()
	if !ok {
		t.Parallel()
		testenv.NeedNamespaces(t)
		child := asChild(t, Options{Dir: t.TempDir()}, 0)
		child.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags: syscall.CLONE_NEWUSER, Unshareflags: syscall.CLONE_NEWNS,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
		}
		out, err := child.CombinedOutput()
		require.NoError(t, err, "%s", out)
		return
	}
	require.NoError(t, syscall.Mount("tmpfs", options.Dir, "tmpfs", 0, "size=6m"))
	filler := filepath.Join(options.Dir, "filler")
	fill := func() { require.ErrorIs(t, os.WriteFile(filler, make([]byte, 7<<20), 0o600), syscall.ENOSPC) }
	refused := func(err error, remedy string) {
		t.Helper()
		require.Equal(t, errs.Unavailable, errs.ClassOf(err), "%v", err)
		require.ErrorContains(t, err, remedy)
	}
	fill()
	_, err := Open(t.Context(), options)
	refused(err, "free space")
	require.NoError(t, os.Remove(filler))

	s, content := open(t, options), files{"a": large(1)}
	c := save(t, s, "t", content)
	_, err = trySave(t, s, "t", tree.Empty, files{"huge": noise(2, 7<<20)})
	refused(err, "free space")
	require.Len(t, packs(t, s), 1, "the room is given back at once")

	fill()
	save(t, s, "t", files{"within the spare room": "text"})
	err = nil
	for n := 0; err == nil && n < 100; n++ {
		_, err = trySave(t, s, "t", tree.Empty, files{"inline": noise(3, 100_000+n)})
	}
	refused(err, "free space")
	requireSaved(t, s, c.ID, content)
	require.Empty(t, verify(t, s))
	require.NoError(t, os.Remove(filler))
	save(t, s, "t", files{"inline": noise(3, 100_000)})

	// A store of format 1 is not used unless it can be upgraded.
	backToFormat1(t, s)
	require.NoError(t, s.Close())
	fill()
	_, err = Open(t.Context(), options)
	refused(err, "free space")
	require.NoError(t, syscall.Mount("", options.Dir, "", syscall.MS_REMOUNT|syscall.MS_RDONLY, ""))
	_, err = Open(t.Context(), options)
	refused(err, "writable")
	require.NoError(t, syscall.Mount("", options.Dir, "", syscall.MS_REMOUNT, "size=12m"))
	s = open(t, options)
	require.Equal(t, formatVersion, formatOf(t, s))
	require.Empty(t, verify(t, s))
	requireSaved(t, s, c.ID, content)
	save(t, s, "t", files{"b": large(4)})
}
