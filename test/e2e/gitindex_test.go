package e2e_test

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

// stale lists what git, without refreshing its index, takes for changed.
const stale = "git diff-index --name-only HEAD; git submodule -q foreach 'git diff-index --name-only HEAD'"

// backdate gives files an old time, so that git does not compare their content by itself.
func backdate(t *testing.T, w *e2e.World, names ...string) {
	t.Helper()
	for _, name := range names {
		require.NoError(t, os.Chtimes(w.Path(name), time.Time{}, time.Unix(1e9, 0)))
	}
}

func TestTheIndexIsFresh(t *testing.T) {
	w := repository(t)
	w.Dir = w.Root + "/lib"
	w.Put(w.Dir+"/lib.txt", "lib\n")
	w.Commit("Lib")
	w.Dir = w.Project
	w.Git("submodule", "-q", "add", w.Root+"/lib", "lib")
	w.Put(".gitattributes", "*.bat text eol=crlf\n")
	w.Put("run.bat", "converted\r\n")
	w.Put("large", strings.Repeat("more than a refresh reads\n", 700_000))
	require.NoError(t, os.Symlink("a.txt", w.Path("link")))
	backdate(t, w, "a.txt", "old.txt", "run.bat", "large", "lib/lib.txt")
	w.Commit("More")
	w.Git("-C", "lib", "status")

	c := w.Serve()
	steps := func(sandbox string) int { return len(c.Call("history", args{"sandbox": sandbox}).Checkpoints) }
	first := c.Exec(stale)
	assert.Empty(t, first.Stdout+first.Stderr+first.Checkpoint, "after a copy")
	c.Call("sandbox", args{"action": "fork", "name": "fork"})
	assert.Empty(t, c.Call("exec", args{"sandbox": "fork", "command": stale}).Stdout, "after a fork")
	assert.Equal(t, 1, steps("default"))

	c.Sh("for f in a.txt run.bat large lib/lib.txt; do echo more >> $f; done; rm link")
	c.Call("restore", args{"checkpoint": "previous"})
	assert.Empty(t, c.Sh(stale), "after a restore")
	assert.Equal(t, 3, steps("default"))

	w.Put("old.txt", "new\n")
	w.Put("run.bat", "pulled\r\n")
	w.Commit("Later")
	c.Call("pull", nil)
	assert.Equal(t, "new\n", c.Sh(stale+"; cat old.txt"), "after a pull")
}

func TestARepositoryThatWasGoneComesBackByteForByte(t *testing.T) {
	w := repository(t)
	w.Put("large", strings.Repeat("more than a refresh reads\n", 700_000))
	backdate(t, w, "a.txt", "old.txt", "large")
	w.Commit("More")
	sh := func(script string) string { return w.Run("exec", "--", script) }
	// The first command does not name git, as a build that runs it would not.
	const sum, unnamed = "cksum .git/index", "g=gi; ${g}t diff-index --name-only HEAD"
	before := sh(sum)
	w.Run("snapshot", "good")
	restore := func() {
		sh("rm -r .git a.txt large")
		w.Run("restore", "good")
		w.Run("stop")
	}
	restore()
	assert.Equal(t, before, sh(sum))
	assert.Empty(t, sh(unnamed), "after the first command")
	restore()
	assert.Empty(t, sh(stale), "before a command that names git")
}

func TestAFreshIndexHidesNoChange(t *testing.T) {
	w := repository(t)
	w.Put("one", "1\n")
	w.Put("two", "2\n")
	backdate(t, w, "one", "two", "old.txt")
	w.Commit("Twins")
	w.Put("old.txt", "odd\n")
	backdate(t, w, "old.txt")

	c := w.Serve()
	const changed = "git diff-index --name-only HEAD"
	assert.Equal(t, "old.txt\n", c.Sh(changed))
	moved := c.Exec("mv one two").Checkpoint
	c.Sh("git checkout -q .")
	c.Call("restore", args{"checkpoint": moved})
	assert.Equal(t, "old.txt\none\ntwo\n", c.Sh(changed))
	assert.Equal(t, " M old.txt\n D one\n M two\n M old.txt\n D one\n M two\n", c.Sh("git status -s; git status -s"))
}
