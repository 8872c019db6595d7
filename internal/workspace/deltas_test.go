package workspace_test

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/test/testenv/slowlink"
)

// seededNoise returns bytes that cannot be compressed.
func seededNoise(seed byte, size int) string {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return string(data)
}

// farBox returns a box whose guest is behind a relay.
func (w *world) farBox() (*box, *slowlink.Relay) {
	b := w.box("default", nil)
	session, relay := guesttest.New(w, guest.Options{Root: b.dir, Linger: true}).ConnectRemote(w)
	b.session = session
	b.reopen(w.history("default"))
	b.write()
	return b, relay
}

func TestAFirstCopyIsOfTheProjectAsItWasRead(t *testing.T) {
	t.Parallel()
	files := map[string]string{"kept": "same", "changed": "before", "removed": "there", "empty": ""}
	w := newWorld(t, files)
	// A file that is as new as the scan is never taken from the project.
	require.Eventually(t, func() bool {
		w.put("clock", "")
		first, errFirst := os.Stat(filepath.Join(w.dir, "kept"))
		last, err := os.Stat(filepath.Join(w.dir, "clock"))
		return errFirst == nil && err == nil && last.ModTime().Sub(first.ModTime()) > 50*time.Millisecond
	}, time.Minute, 10*time.Millisecond)
	seed, err := w.history("default").Seed(t.Context(), workspace.SeedOptions{Source: func(context.Context) (*workspace.Project, error) { return w.project, nil }})
	require.NoError(t, err)
	defer seed.Close()
	before, err := os.Stat(filepath.Join(w.dir, "changed"))
	require.NoError(t, err)
	w.put("changed", "later!")
	require.NoError(t, os.Chtimes(filepath.Join(w.dir, "changed"), before.ModTime(), before.ModTime()))
	require.NoError(t, os.Remove(filepath.Join(w.dir, "removed")))

	b := &box{t: w, dir: t.TempDir()}
	require.NoError(t, seed.Send(t.Context(), guesttest.Start(t, b.dir)))
	for path, content := range files {
		assert.Equal(t, content, b.get(path))
	}
}

func TestOnlyWhatTheOtherSideLacksIsSent(t *testing.T) {
	t.Parallel()
	const size, little = 4 << 20, 400 << 10
	first, small := seededNoise(1, size), seededNoise(2, 500_000)
	w := newWorld(t, map[string]string{"large": first, "old/small": small, "empty": ""})
	b, relay := w.farBox()
	check := func(what string, action func(), files map[string]string) {
		traffic := relay.Measure(action)
		assert.Less(t, traffic.Up+traffic.Down, int64(little), what)
		head, err := b.Recent(t.Context(), 1)
		require.NoError(t, err)
		for path, content := range files {
			want := tree.Sum([]byte(content))
			assert.Equal(t, want, tree.Sum([]byte(b.get(path))), "%s: %s in the workspace", what, path)
			stored, err := tree.Lookup(t.Context(), w.checkpoints, head[0].Root, path)
			require.NoError(t, err)
			assert.Equal(t, want, stored.Hash, "%s: %s in the checkpoint", what, path)
		}
	}

	changed := first[:1000] + "an insert" + first[1000:size/2] + "a change" + first[size/2+8:]
	check("a change", func() { b.write("large", changed) }, map[string]string{"large": changed})
	swapped := changed[size/2:] + changed[:size/2]
	check("two files, one with its halves swapped", func() { b.write("large", swapped, "old/small", small+"more") },
		map[string]string{"large": swapped, "old/small": small + "more"})
	check("a restore", func() { b.restore(workspace.NameBase) }, map[string]string{"large": first, "old/small": small})

	w.put("large", changed)
	w.put("copy", first)
	require.NoError(t, os.Rename(filepath.Join(w.dir, "old"), filepath.Join(w.dir, "new")))
	pull := func() {
		_, err := b.Pull(t.Context(), workspace.PullRequest{}, workspace.Cause{})
		require.NoError(t, err)
	}
	check("a pull", pull, map[string]string{"large": changed, "copy": first, "new/small": small})
	w.put("second copy", changed)
	check("a pull of a copy", pull, map[string]string{"second copy": changed})
}

func TestACopyFromAFileThatHasChangedIsAConflict(t *testing.T) {
	t.Parallel()
	b, _ := newWorld(t, map[string]string{"other": "not the same", "short": "no"}).farBox()
	before := b.list()
	for _, basis := range []string{"other", "short", "gone"} {
		edit, err := wire.EditFolder(t.Context(), b.session, wire.EditFolderRequest{})
		require.NoError(t, err)
		require.NoError(t, edit.AddCopy(folder.Op{Path: "new", New: tree.Entry{Kind: tree.File, Mode: 0o644, Size: 4, Hash: tree.Sum([]byte("text"))}}, basis))
		require.ErrorIs(t, edit.Commit(), errs.Conflict, basis)
		edit.Close()
	}
	assert.Equal(t, before, b.list())
}

func TestCutsDamageNoCheckpointOrRestore(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{"file": seededNoise(1, 300_000)})
	b, relay := w.farBox()
	cuts := rand.New(rand.NewPCG(1, 0))
	relay.CutAfter(func() int64 { return 100_000 + cuts.Int64N(1_500_000) })
	traffic := relay.Measure(func() {
		b.write("file", seededNoise(2, 3<<20), "new", seededNoise(3, 1<<20))
		changed := b.list()
		undo := b.restore(workspace.NameBase).Undo
		assert.True(t, assert.ObjectsAreEqual(w.list(), b.list()))
		b.restore(undo)
		assert.True(t, assert.ObjectsAreEqual(changed, b.list()))
	})
	assert.Greater(t, traffic.Connections, 3)
}
