package workspace_test

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/test/testenv"
)

func TestRandomTreesAreRestoredExactly(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for seed := range uint64(2) {
		w, random := newWorld(t, nil), rand.New(rand.NewPCG(seed, 1))
		w.remote = seed%2 == 1
		foldertest.Stir(random, w.dir, 40)
		b := w.box("default", nil)
		require.Equal(t, foldertest.List(t, w.dir, true), foldertest.List(t, b.dir, true), "a copy keeps times")
		var ids []string
		saved := map[string]map[string]string{}
		for range 25 {
			foldertest.Stir(random, b.dir, random.IntN(15))
			if len(ids) == 0 || random.IntN(2) == 0 {
				ids = append(ids, b.write().Head)
				saved[ids[len(ids)-1]] = b.list()
				continue
			}
			before, target := b.list(), ids[random.IntN(len(ids))]
			undo := b.restore(target).Undo
			require.Equal(t, saved[target], b.list(), "seed %d", seed)
			ids, saved[undo] = append(ids, undo), before
		}
		require.Equal(t, foldertest.List(t, b.dir, true), foldertest.List(t, b.fork("copy").dir, true), "a fork keeps times")
		report, err := w.store.Verify(t.Context())
		require.NoError(t, err)
		assert.Empty(t, report.Damage)
	}
}

func TestRecord(t *testing.T) {
	t.Parallel()
	b := newWorld(t, map[string]string{".gitignore": "build/\n", "a": "1", ".git/HEAD": "ref: refs/heads/main\n"}).box("default", nil)
	assert.Empty(t, b.write().Checkpoint)
	require.NoError(t, os.Chtimes(filepath.Join(b.dir, "a"), time.Time{}, time.Unix(5, 0)))
	assert.Empty(t, b.write().Checkpoint, "a new time alone is no change")

	pairs := []string{"a", "", "z", "new", ".git/other", "x"}
	for i := range 60 {
		pairs = append(pairs, fmt.Sprint("build/", i), "out")
	}
	outcome := b.write(pairs...)
	assert.Equal(t, 62, outcome.Count)
	assert.Len(t, outcome.Changed, workspace.MaxListed)
	assert.Equal(t, "d:a a:z a:build/0", show(outcome.Changed[:3]))

	b.Configure(workspace.Settings{Manual: true})
	assert.Empty(t, b.write("z", "unrecorded").Checkpoint)
	b.Configure(workspace.Settings{Rules: folder.Rules{MaxFiles: 10}})
	_, err := b.Record(t.Context(), workspace.Cause{})
	require.ErrorIs(t, err, errs.LimitExceeded)
	assert.ErrorContains(t, err, "build/")
}

func TestPrevious(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{"a": "0", ".git/HEAD": "ref: refs/heads/main\n"})
	b, previous := w.box("default", nil), workspace.RestoreRequest{Checkpoint: workspace.NamePrevious}
	_, err := b.Restore(t.Context(), previous, workspace.Cause{})
	require.ErrorIs(t, err, errs.NotFound)

	b.write("a", "1")
	b.apply()
	b.write(".git/index", "staged", ".git/objects/aa/bb", "blob")
	_, _, err = b.Snapshot(t.Context(), workspace.SnapshotRequest{}, workspace.Cause{})
	require.NoError(t, err)
	w.put("b", "the user's")
	assert.Contains(t, b.prepare(), "followed")

	previous.Connected = func(_ context.Context, author string) (bool, error) { return author == "agent", nil }
	_, err = b.Restore(t.Context(), previous, workspace.Cause{Author: "other"})
	require.ErrorIs(t, err, errs.Conflict)
	_, err = b.Restore(t.Context(), previous, workspace.Cause{Author: "agent"})
	require.NoError(t, err)
	assert.Equal(t, "0", b.get("a"))

	foldertest.Put(t, b.dir, "a", "by a background process")
	undo := b.restore(workspace.NamePrevious).Undo
	assert.Equal(t, "0", b.get("a"))
	b.restore(undo)
	assert.Equal(t, "by a background process", b.get("a"))
}

func TestRestoreGivesTheTimesThatBuildToolsNeed(t *testing.T) {
	t.Parallel()
	b := newWorld(t, map[string]string{".gitignore": "out*\n", "source": "1", "same": "1", "out": "1", "out.same": "1"}).box("default", nil)
	built, start := modTime(t, b.dir, "out"), b.write().Head
	kept, later := modTime(t, b.dir, "out.same"), time.Now().Add(time.Hour).Truncate(time.Second)
	for _, path := range []string{"same", "out.same"} {
		require.NoError(t, os.Chtimes(filepath.Join(b.dir, path), later, later))
	}
	b.write("source", "2", "out", "2")
	before := time.Now()
	assert.Equal(t, "m:source m:out", show(b.restore(start).Changed))
	assert.False(t, modTime(t, b.dir, "source").Before(before))
	assert.Equal(t, []time.Time{built, kept, later}, []time.Time{modTime(t, b.dir, "out"), modTime(t, b.dir, "out.same"), modTime(t, b.dir, "same")})
}

func TestExcludedAndCachedFiles(t *testing.T) {
	t.Parallel()
	for _, remote := range []bool{false, true} {
		w := newWorld(t, map[string]string{"src/a": "1", "data/big": "x", ".gradle/warm": "x", "target/" + folder.CacheTag: "x"})
		w.remote, w.rules = remote, folder.Rules{Exclude: []string{"data/"}, Caches: []string{".gradle/"}}
		b := w.box("default", nil)
		assert.NoDirExists(t, filepath.Join(b.dir, "data"))
		assert.Equal(t, "xx", b.get(".gradle/warm")+b.get("target/"+folder.CacheTag))
		assert.Empty(t, b.write("data/mine", "y", ".gradle/warm", "y", "target/out", "y").Checkpoint)
		assert.Equal(t, "y", b.fork("copy").get("target/out"))

		// A folder that becomes a cache is not deleted: not in the project, and not for good in the sandbox.
		b.write("src/"+folder.CacheTag, "x", "src/new", "unsaved")
		assert.Empty(t, b.apply().Changed)
		assert.Equal(t, "1", w.get("src/a"))
		undo := b.restore(workspace.NameBase).Undo
		assert.NoFileExists(t, filepath.Join(b.dir, "src/new"))
		assert.Equal(t, "yyy", b.get("data/mine")+b.get(".gradle/warm")+b.get("target/out"))
		b.restore(undo)
		assert.Equal(t, "unsaved", b.get("src/new"))

		b.Configure(workspace.Settings{Rules: folder.Rules{Exclude: []string{"data/", "src/", ".gradle/"}}})
		assert.Empty(t, b.diff(workspace.DiffRequest{}), "what is newly excluded was not deleted")
	}
}

func TestSnapshot(t *testing.T) {
	t.Parallel()
	b := newWorld(t, map[string]string{"report.json": "{}"}).box("default", nil)
	take := func(request workspace.SnapshotRequest) (checkpoint.Checkpoint, error) {
		taken, _, err := b.Snapshot(t.Context(), request, workspace.Cause{})
		return taken, err
	}
	_, err := take(workspace.SnapshotRequest{Label: "twice"})
	require.NoError(t, err)
	newer, err := take(workspace.SnapshotRequest{Label: "twice", Note: "why", Artifacts: []wire.Path{{Name: "report.json"}}})
	require.NoError(t, err)
	found, err := b.Find(t.Context(), "twice")
	require.NoError(t, err)
	assert.Equal(t, newer.ID, found.ID)
	assert.Equal(t, []checkpoint.Message{{Role: workspace.RoleNote, Content: "why"}}, found.Conversation)
	artifact, err := b.OpenArtifact(t.Context(), found.Artifacts[0])
	require.NoError(t, err)
	defer artifact.Close()
	content, err := io.ReadAll(artifact)
	require.NoError(t, err)
	assert.Equal(t, "{} application/json", string(content)+" "+found.Artifacts[0].MediaType)

	for request, want := range map[*workspace.SnapshotRequest]error{
		{Label: "base"}: errs.InvalidArgument, {Label: "two\nlines"}: errs.InvalidArgument,
		{Note: strings.Repeat("x", workspace.MaxNote+1)}: errs.LimitExceeded,
		{Artifacts: []wire.Path{{Name: "absent"}}}:       errs.NotFound,
	} {
		_, err := take(*request)
		require.ErrorIs(t, err, want)
	}
	assert.Equal(t, newer.ID, b.write().Head, "a refusal adds nothing")

	foreign := workspace.History{Store: b.Store, Scope: "another project", Name: "default"}
	_, err = foreign.Find(t.Context(), newer.ID)
	require.ErrorIs(t, err, errs.NotFound)
}

func TestReadAt(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{"dir/file": "old"})
	for name, target := range map[string]string{"relative": "dir/../dir", "absolute": "/root/dir/file", "out": "/etc/passwd", "up": "..", "loop": "loop"} {
		require.NoError(t, os.Symlink(target, filepath.Join(w.dir, name)))
	}
	b := w.box("default", nil)
	b.write("dir/file", "new")
	w.put("dir/file", "the user's")
	read := func(state, path string) (got string, err error) {
		err = b.ReadAt(t.Context(), state, "/root", path, func(found workspace.Stored) error {
			if found.Content == nil {
				got = found.Listing[0].Name
				return nil
			}
			content, err := io.ReadAll(found.Content)
			got = string(content)
			return err
		})
		return got, err
	}
	for at, want := range map[[2]string]string{{"base", "relative/file"}: "old", {"now", "absolute"}: "new", {"project", "dir/file"}: "the user's", {"previous", "dir"}: "file"} {
		got, err := read(at[0], at[1])
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for _, path := range []string{"out", "up/x", "loop", "absent"} {
		_, err := read("base", path)
		require.ErrorIs(t, err, errs.NotFound, path)
	}
}

func TestAdoptedWorkCanRevertNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{"same": "1", "sub/edited": "1"})
	b := w.box("default", nil)
	b.write("new", "work")
	w.put("sub/edited", "the user's")
	require.NoError(t, b.Delete(t.Context()))
	_, err := b.Record(t.Context(), workspace.Cause{})
	require.ErrorIs(t, err, errs.NotFound)

	require.NoError(t, b.Adopt(t.Context()))
	assert.Equal(t, "a:new a:sub/edited", b.diff(workspace.DiffRequest{}))
	_, err = b.Apply(t.Context(), workspace.ApplyRequest{}, workspace.Cause{})
	require.ErrorIs(t, err, errs.Conflict)
}

func TestChangesAreListedWithoutAutomaticCheckpoints(t *testing.T) {
	t.Parallel()
	b := newWorld(t, map[string]string{".gitignore": "*.o\n", "old": "1"}).box("default", nil)
	b.Configure(workspace.Settings{Manual: true})
	b.write("a.o", "same", "dir/new", "same")
	outcome := b.write("old", "")
	assert.Equal(t, "a:dir/new d:old a:a.o", show(outcome.Changed))
	assert.Empty(t, outcome.Checkpoint)

	b.restore(b.restore(workspace.NameBase).Undo)
	assert.Equal(t, "same", b.get("dir/new"), "listing left nothing half stored")
	assert.Empty(t, b.write().Changed)
}
