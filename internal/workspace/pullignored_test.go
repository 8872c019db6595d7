package workspace_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/workspace"
)

// pullNotes pulls, and returns the changes and the notes.
func (b *box) pullNotes(how merge.Resolution, paths ...string) (changed, notes string) {
	b.t.Helper()
	pulled, err := b.Pull(b.t.Context(), workspace.PullRequest{Paths: paths, OnConflict: how}, workspace.Cause{})
	require.NoError(b.t, err)
	return show(pulled.Changed), strings.Join(pulled.Notes, " ")
}

func TestIgnoredThingsArePulledWholeOrNotAtAll(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{
		".gitignore": "deps/\nvenv/\ndev.db*\n*-wal\n.env*\n*.out\n", "deps/lib/index": "1", "venv/a.py": "1", "dev.db": "1", "kept.db": "1",
		".env": "A=1\n\nB=1\n", ".env.test": "A=1\n", "a.out": "1\n\n1\n",
	})
	b := w.box("default", nil)
	b.write("deps/lib/two", "2", "venv/__pycache__/a.pyc", "2", "dev.db", "2", "kept.db", "2", ".env", "A=2\n\nB=1\n", ".env.test", "A=2\n", "a.out", "2\n\n1\n")
	for path, content := range map[string]string{
		"deps/lib/index": "3", "venv/a.py": "3", "dev.db-wal": "3", "kept.db-wal": "3", ".env": "A=1\n\nB=3\n", ".env.test": "A=3\n", "a.out": "1\n\n3\n",
	} {
		w.put(path, content)
	}
	changed, notes := b.pullNotes(merge.Fail)
	assert.Equal(t, "m:.env d:venv/__pycache__/a.pyc m:venv/a.py", changed)
	assert.Equal(t, "A=2\n\nB=3\n", b.get(".env"))
	assert.Contains(t, notes, ": .env.test, a.out, deps, dev.db, kept.db. ")

	changed, notes = b.pullNotes(merge.Fail, "deps")
	assert.Empty(t, changed)
	assert.Contains(t, notes, ": deps. ")
	changed, _ = b.pullNotes(merge.KeepSource, "deps", "dev.db")
	assert.Equal(t, "m:deps/lib/index d:deps/lib/two m:dev.db a:dev.db-wal", changed)
	changed, _ = b.pullNotes(merge.KeepTarget, ".env.test", "kept.db")
	assert.Empty(t, changed)
	changed, _ = b.pullNotes(merge.Fail, "a.out")
	assert.Equal(t, "m:a.out", changed)
	changed, notes = b.pullNotes(merge.Fail)
	assert.Empty(t, changed+notes)
}

func TestPulledOutputIsOlderThanTheSandboxsSources(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{".gitignore": "out*\n", "source": "1"})
	b, later := w.box("default", nil), time.Now().Add(time.Hour).Truncate(time.Second)
	build := func(content string) {
		for i, path := range []string{"out/z.o", "out/program"} {
			w.put(path, content)
			require.NoError(t, os.Chtimes(filepath.Join(w.dir, path), later, later.Add(time.Duration(i)*time.Second)))
		}
	}
	build("1")
	b.pullNotes(merge.Fail)
	assert.Equal(t, later, modTime(t, b.dir, "out/z.o"), "built from the same sources")

	b.write("source", "2")
	build("2")
	b.pullNotes(merge.Fail)
	assert.Equal(t, "2", b.get("out/program"))
	assert.True(t, modTime(t, b.dir, "out/program").Before(modTime(t, b.dir, "source")))
	assert.True(t, modTime(t, b.dir, "out/z.o").Before(modTime(t, b.dir, "out/program")))
}

func TestRenamesCarryEditsBothWays(t *testing.T) {
	t.Parallel()
	const text = "one\ntwo\nthree\nfour\nfive\n"
	w := newWorld(t, map[string]string{".gitignore": "out\n", "a": text, "b": strings.ToUpper(text)})
	b := w.box("default", nil)
	assert.Equal(t, "a", b.write("a", "", "lib/c", text).Changed[1].From)
	b.write("lib/c", "agent\n"+text, "b", "agent\n"+strings.ToUpper(text))
	w.put("a", text+"user\n")
	require.NoError(t, os.Rename(filepath.Join(w.dir, "b"), filepath.Join(w.dir, "d")))
	w.put("out/b", strings.ToUpper(text))

	assert.Equal(t, "d:a m:d a:lib/c", show(b.apply().Changed))
	assert.Equal(t, "agent\n"+text+"user\n", w.get("lib/c"))
	assert.Equal(t, "agent\n"+strings.ToUpper(text), w.get("d"))
	b.pullNotes(merge.Fail)
	assert.Equal(t, w.list(), b.list())
}
