package onhost

import (
	"os"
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
