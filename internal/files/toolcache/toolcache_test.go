package toolcache

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// newCache returns a cache with the file sub/f, whose name is a folder that does not exist yet.
func newCache(t *testing.T) *Cache {
	t.Helper()
	root, err := os.OpenRoot(t.TempDir())
	require.NoError(t, err)
	t.Cleanup(func() { root.Close() })
	require.NoError(t, root.Mkdir("sub", 0o755))
	require.NoError(t, root.WriteFile("sub/f", []byte("content"), 0o644))
	return &Cache{Name: filepath.Join(t.TempDir(), "copy"), Root: root}
}

func TestTooLargeIsLeftOut(t *testing.T) {
	small, large := newCache(t), newCache(t)
	require.NoError(t, os.Truncate(filepath.Join(large.Root.Name(), "sub/f"), MaxBytes+1))
	var archive bytes.Buffer
	require.NoError(t, Pack(&archive, []*Cache{large, small}))
	left, err := Unpack(&archive, []string{small.Name, large.Name})
	require.NoError(t, err)
	assert.Equal(t, []string{large.Name}, left)
	assert.NoDirExists(t, large.Name)
	assert.FileExists(t, small.Name+"/sub/f")
}

func TestChangingCacheIsNotCopied(t *testing.T) {
	for name, change := range map[string]func(*os.Root) error{
		"shrunk":  func(r *os.Root) error { return r.WriteFile("sub/f", nil, 0o644) },
		"removed": func(r *os.Root) error { return r.Remove("sub/f") },
	} {
		c := newCache(t)
		Choose([]*Cache{c})
		require.NoError(t, change(c.Root))
		require.Error(t, c.CopyTo(t.Context(), filepath.Join(t.TempDir(), "copy"), ""), name)

		var archive bytes.Buffer
		out := tar.NewWriter(&archive)
		require.Error(t, c.pack(out), name)
		require.NoError(t, out.Close())
		_, err := Unpack(&archive, []string{c.Name})
		require.NoError(t, err)
		assert.NoDirExists(t, c.Name, name)
	}
}

func TestUnpackStaysInTheCaches(t *testing.T) {
	c := newCache(t)
	var archive bytes.Buffer
	require.NoError(t, Pack(&archive, []*Cache{c}))
	left, err := Unpack(&archive, []string{t.TempDir()})
	require.NoError(t, err)
	assert.Equal(t, []string{c.Name}, left)
	assert.NoDirExists(t, c.Name)
}
