package workspace_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/test/testenv"
)

// The writer never stops, and at each moment z holds the number in a, or the one before.
func TestACheckpointIsTheStateOfOneMoment(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{"a": "000000000", "m": strings.Repeat("between", 1<<17), "z": "000000000"})
	b := w.box("default", nil)
	const writer = `i=0; while :; do i=$((i+1)); printf %09d $i 1<>a; printf %09d $i 1<>m; printf %09d $i 1<>z; done`
	_, err := wire.Exec.Call(t.Context(), b.session, wire.ExecRequest{Command: "sh -c '" + writer + "'; :", Background: true})
	require.NoError(t, err)

	last := 0
	for range 5 {
		// It also shows that the writer was resumed.
		require.Eventually(t, func() bool { return b.get("z") > fmt.Sprintf("%09d", last) }, time.Minute, time.Millisecond)
		saved, outcome, err := b.Snapshot(t.Context(), workspace.SnapshotRequest{}, workspace.Cause{})
		require.NoError(t, err)
		assert.Empty(t, outcome.Notices)
		number := func(name string) int {
			e, err := tree.Lookup(t.Context(), w.checkpoints, saved.Root, name)
			require.NoError(t, err)
			blob, err := w.checkpoints.OpenBlob(t.Context(), e.Hash)
			require.NoError(t, err)
			defer blob.Close()
			var digits string
			_, err = fmt.Fscan(blob, &digits)
			require.NoError(t, err)
			n, err := strconv.Atoi(digits)
			require.NoError(t, err)
			return n
		}
		last = number("z")
		assert.Contains(t, []int{last, last + 1}, number("a"))
	}
}

func TestAVirtualEnvironmentIsNoCache(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{".venv/" + folder.CacheTag: cacheTag, ".venv/pyvenv.cfg": "home = /usr/bin"})
	b := w.box("default", nil)
	good := b.write("conda/"+folder.CacheTag, cacheTag, "conda/conda-meta/history", "1").Head
	want := b.list()
	deleted := b.write(".venv", "", "conda", "")
	assert.Equal(t, 4, deleted.Count)
	assert.Empty(t, deleted.Notices)
	b.restore(good)
	assert.Equal(t, want, b.list())

	b.write(".venv/pyvenv.cfg", "")
	b.restore(good)
	assert.Equal(t, want, b.list())
}

func TestADeletedCacheIsNamedOnce(t *testing.T) {
	t.Parallel()
	for _, remote := range []bool{false, true} {
		w := newWorld(t, map[string]string{"target/" + folder.CacheTag: cacheTag, ".gradle/warm": "1"})
		w.remote, w.rules = remote, folder.Rules{Caches: []string{".gradle/"}}
		b := w.box("default", nil)
		assert.Regexp(t, `will not come back.*\.gradle, target`, b.write("target", "", ".gradle", "").Notices)
		assert.Empty(t, b.write("new/"+folder.CacheTag, cacheTag, "kept/"+folder.CacheTag, cacheTag, "kept/file", "1").Notices)
		assert.Regexp(t, `will not come back.*: new\.`, b.write("new/"+folder.CacheTag, "", "kept/"+folder.CacheTag, "").Notices)
	}
}

func TestHolesStayHoles(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	const size = 16 << 20
	for _, remote := range []bool{false, true} {
		w := newWorld(t, map[string]string{"disk": "start"})
		w.remote = remote
		require.NoError(t, os.Truncate(filepath.Join(w.dir, "disk"), size))
		b := w.box("default", nil)
		isSparse := func(dir, name string) {
			t.Helper()
			info, err := os.Stat(filepath.Join(dir, name))
			require.NoError(t, err)
			assert.EqualValues(t, size, info.Size())
			assert.Less(t, info.Sys().(*syscall.Stat_t).Blocks*512, int64(size/8))
		}
		isSparse(b.dir, "disk")

		file, err := os.Create(filepath.Join(b.dir, "new"))
		require.NoError(t, err)
		_, err = file.WriteAt([]byte("end"), size-3)
		require.NoError(t, err)
		require.NoError(t, file.Close())
		want, good := tree.Sum([]byte(b.get("new"))), b.write().Head
		b.write("new", "")
		b.restore(good)
		isSparse(b.dir, "new")
		b.apply()
		isSparse(w.dir, "new")
		assert.Equal(t, want, tree.Sum([]byte(w.get("new"))))
	}
}
