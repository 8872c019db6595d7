package e2e_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/e2e"
)

const (
	// stateFixture is a state folder of format version 1, without its environments, which are rebuilt.
	stateFixture = "testdata/state1"
	// writeFixture makes the test write it, for a new format. One that exists stands for a release, and is kept.
	writeFixture = "SANDBOX_MCP_WRITE_FIXTURE"
	// fixtureProject is the same on every machine, since a history belongs to a project's path.
	fixtureProject = "/mnt"

	fixtureListing = `. d 755
./a.txt f 644
./empty d 700
./link l 777 a.txt
./long f 644
./run.sh f 755
`
	fixtureContent = "applied\n400000\n"
)

func fixtureWorld(t *testing.T) *e2e.World {
	t.Helper()
	w := world(t)
	ownMounts(t)
	require.NoError(t, unix.Mount(w.Project, fixtureProject, "", unix.MS_BIND, ""))
	w.Project, w.Dir = fixtureProject, fixtureProject
	return w
}

func writeStateFixture(t *testing.T, w *e2e.World) {
	t.Helper()
	w.Put("a.txt", "original\n")
	w.Run("exec", "--", "echo applied > a.txt")
	w.Run("apply")
	w.Run("exec", "--", "umask 022; seq 400000 | tr -dc '\\n' > long; mkdir -m 700 empty; ln -s a.txt link; echo true > run.sh; chmod +x run.sh")
	w.Run("snapshot", "kept")
	w.Run("fork", "other")
	w.Run("exec", "--", "rm -r *; echo unapplied > b.txt")
	w.Run("stop")
	require.NoDirExists(t, stateFixture)
	require.NoError(t, os.CopyFS(filepath.Join(stateFixture, "store"), os.DirFS(filepath.Join(w.State, "store"))))
	fixture, err := filepath.Abs(stateFixture)
	require.NoError(t, err)
	for path, content := range w.Fingerprint(fixture) {
		require.NotContains(t, content, w.Root, path)
	}
}

func TestStateOfFormat1(t *testing.T) {
	w := fixtureWorld(t)
	if os.Getenv(writeFixture) != "" {
		writeStateFixture(t, w)
		return
	}
	require.NoError(t, os.CopyFS(w.State, os.DirFS(stateFixture)))
	w.Put("a.txt", "applied\n")
	w.Run("verify")
	assert.Contains(t, w.Run("ls"), "other")
	assert.Contains(t, w.Run("audit"), "echo applied")

	c := w.Serve()
	assert.Equal(t, "unapplied\n", c.Sh("cat *"))
	assert.Equal(t, map[string]string{"a.txt": "deleted", "b.txt": "added"}, c.Call("diff", nil).Changes())
	c.Call("restore", args{"checkpoint": "kept"})
	for _, name := range []string{"default", "other"} {
		shown := c.Call("exec", args{"sandbox": name, "command": `find . -printf '%p %y %m %l\n' | sed 's/ $//' | LC_ALL=C sort; cat a.txt; wc -l < long`})
		assert.Equal(t, fixtureListing+fixtureContent, shown.Stdout)
	}
	w.Run("apply", "--undo")
	assert.Equal(t, "original\n", w.Get("a.txt"))
	w.Run("gc", "--grace", "0s")
	w.Run("verify")
}

func TestStateOfANewerFormatIsRefusedAndLeftAlone(t *testing.T) {
	w := world(t)
	require.NoError(t, os.CopyFS(w.State, os.DirFS(stateFixture)))
	alterStore(t, w, `UPDATE meta SET format = 2`)
	before := w.Fingerprint(w.State)
	c := w.Serve()
	c.Try("exec", args{"command": "true"}).Refused(t, "unavailable", "format version 2", "upgrade")
	c.Process.Close()
	assert.Contains(t, w.Try("gc").Stderr, "format version 2")
	assert.Equal(t, before, w.Fingerprint(w.State))
}
