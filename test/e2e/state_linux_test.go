package e2e_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/test/e2e"
)

const (
	// These are state folders of each format, without their environments, which are rebuilt.
	state1 = "testdata/state1"
	state2 = "testdata/state2"
	// projectArchive lies beside a fixture's state. Git cannot hold a repository's files as they are.
	projectArchive = "project.tar.gz"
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

func TestStateOfFormat1(t *testing.T) {
	w := fixtureWorld(t)
	require.NoError(t, os.CopyFS(w.State, os.DirFS(state1)))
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

func runTar(t *testing.T, args ...string) {
	t.Helper()
	output, err := exec.CommandContext(t.Context(), "tar", append([]string{"-C", fixtureProject}, args...)...).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

func writeStateFixture(t *testing.T, w *e2e.World, fixture string) {
	t.Helper()
	require.NoDirExists(t, fixture)
	const base = "provider: native\n"
	w.Configure(base)
	w.Put("a.txt", "original\n")
	w.Put("chunked", strings.Repeat("line\n", 100_000))
	w.Commit("Start")
	w.Git("config", "user.name", "Test")
	w.Git("config", "user.email", "test@example.com")
	w.Run("exec", "--", "echo applied > a.txt; git commit -qam Applied; echo kept > ~/note")
	w.Run("fork", "other")
	w.Run("exec", "--sandbox", "other", "--", "echo forked > c.txt; git add c.txt; git commit -qm Forked")
	w.Run("apply", "--sandbox", "other", "--branch", "side")
	w.Run("apply")
	w.Run("snapshot", "kept")
	w.Run("exec", "--", "echo unapplied > b.txt")
	removeIdle(w, base)
	for _, part := range []string{"store", "projects"} {
		require.NoError(t, os.CopyFS(filepath.Join(fixture, part), os.DirFS(filepath.Join(w.State, part))))
	}
	runTar(t, "-czf", filepath.Join(fixture, projectArchive), ".")
}

func TestStateOfFormat2(t *testing.T) {
	w := fixtureWorld(t)
	fixture, err := filepath.Abs(state2)
	require.NoError(t, err)
	if os.Getenv(writeFixture) != "" {
		writeStateFixture(t, w, fixture)
		return
	}
	require.NoError(t, os.CopyFS(w.State, os.DirFS(fixture)))
	runTar(t, "--no-same-owner", "-xzf", filepath.Join(fixture, projectArchive))
	const look = "git log --format=%s; git status -s"
	project := func() string { return w.Git("log", "--format=%s") + w.Git("status", "-s") }
	w.Run("verify")
	assert.Contains(t, w.Run("audit"), "echo applied")
	assert.Equal(t, "Applied\nStart\n", project())
	assert.Equal(t, "Applied\nStart\n?? b.txt\nkept\n", w.Run("exec", "--", look+"; cat ~/note"))
	assert.Equal(t, "100000\n", w.Run("exec", "--", "grep -cx line chunked"))
	assert.Equal(t, "Forked\nApplied\nStart\n", w.Run("exec", "--sandbox", "other", "--", look))
	w.Run("gc", "--grace", "0s")

	w.Run("apply", "--undo")
	assert.Equal(t, "Start\n", project())
	assert.Equal(t, "original\n", w.Get("a.txt"))
	w.Run("apply", "--undo")
	assert.Empty(t, w.Git("branch", "--list", "side"))
	w.Run("restore", "kept")
	w.Run("apply")
	assert.Equal(t, "Applied\nStart\n", project())
	w.Run("apply", "--sandbox", "other")
	assert.Equal(t, "Forked\nApplied\nStart\n", project())
	w.Git("fsck", "--strict")
	w.Run("verify")
}

func TestStateOfANewerFormatIsRefusedAndLeftAlone(t *testing.T) {
	w := world(t)
	require.NoError(t, os.CopyFS(w.State, os.DirFS(state1)))
	alterStore(t, w, `UPDATE meta SET format = 3`)
	before := w.Fingerprint(w.State)
	c := w.Serve()
	c.Try("exec", args{"command": "true"}).Refused(t, "unavailable", "format version 3", "upgrade")
	c.Process.Close()
	assert.Contains(t, w.Try("gc").Stderr, "format version 3")
	assert.Equal(t, before, w.Fingerprint(w.State))
}
