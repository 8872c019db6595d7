package e2e_test

import (
	"context"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"

	"sandbox-mcp/test/e2e"
)

// movingRoots are those of a client that moves, and never says so.
type movingRoots struct{ folders atomic.Pointer[[]string] }

func (r *movingRoots) moveTo(folders ...string) { r.folders.Store(&folders) }

func (r *movingRoots) ListRoots(context.Context, mcp.ListRootsRequest) (*mcp.ListRootsResult, error) {
	listed := &mcp.ListRootsResult{Roots: []mcp.Root{}}
	for _, folder := range *r.folders.Load() {
		listed.Roots = append(listed.Roots, mcp.Root{URI: "file://" + folder})
	}
	return listed, nil
}

func TestRootsNameTheProject(t *testing.T) {
	onBothRevisions(t, func(t *testing.T, revision string) {
		w := world(t)
		w.Put("marker", "the project\n")
		w.Dir = w.Home
		w.ServeTo(e2e.ClientOptions{Revision: revision}).Try("exec", args{"command": "true"}).Refused(t, "limit_exceeded", "--project")
		useless := w.ServeTo(e2e.ClientOptions{Revision: revision, Roots: []string{"/"}})
		useless.Try("exec", args{"command": "true"}).Refused(t, "limit_exceeded", "--project")

		c := w.ServeTo(e2e.ClientOptions{Revision: revision, Roots: []string{w.Home, w.Path("absent"), w.Project}})
		assert.Equal(t, "the project\n", c.Sh("cat marker"))

		w.Dir = w.Project
		several := w.ServeTo(e2e.ClientOptions{Revision: revision, Roots: []string{t.TempDir(), w.Project}})
		assert.Equal(t, "the project\n", several.Sh("cat marker"), "of several roots, the server's own counts")

		pinned := w.ServeTo(e2e.ClientOptions{Revision: revision, Roots: []string{t.TempDir()}, Flags: []string{"--project", w.Project}})
		assert.Regexp(t, `(?s)^the project\n.*started with --project`, pinned.Exec("cat marker").Text)
		assert.NotContains(t, pinned.Exec("true").Text, "--project")
	})
}

func TestAScratchFolderStandsInForAProject(t *testing.T) {
	w := world(t)
	w.Commit("Start")
	scratch := filepath.Join(w.Root, "scratch")
	assert.Equal(t, w.Project+"\n", w.Serve("--scratch", scratch).Sh("pwd"))
	assert.NoDirExists(t, scratch)

	w.Dir = w.Home
	t.Cleanup(func() { w.Try("rm", "--force", "--project", scratch) })
	assert.Contains(t, w.Serve("--scratch", scratch).Exec("true").Text, "the scratch folder "+scratch)
	w.Serve("--scratch", w.Path("inside")).Try("exec", args{"command": "true"}).Refused(t, "unavailable", "project of its own")
}

func TestEachCallGoesToTheCheckoutThatTheClientIsIn(t *testing.T) {
	onBothRevisions(t, func(t *testing.T, revision string) {
		w := world(t)
		w.Put("sub/kept", "x\n")
		w.Commit("Start")
		side := filepath.Join(w.Root, "side")
		w.Git("worktree", "add", "-q", side)
		t.Cleanup(func() { w.Try("rm", "--force", "--project", side) })
		var roots movingRoots
		roots.moveTo(w.Project)
		c := w.ServeTo(e2e.ClientOptions{
			Revision: revision, OwnSandbox: true, More: []client.ClientOption{client.WithRootsHandler(&roots)},
			Elicit: e2e.Answer(mcp.ElicitationResponseActionAccept, args{"approve": true}),
		})
		assert.NotContains(t, c.Exec("touch in-main").Text, "The client is")

		roots.moveTo(side, w.Project)
		moved := c.Exec("touch in-side").Text
		assert.Contains(t, moved, "The client is now in "+side)
		assert.Contains(t, moved, "unapplied work in 1 file (in-main)")
		assert.Contains(t, moved, "apply --project "+w.Project+" --sandbox default")

		roots.moveTo(filepath.Join(side, "sub"))
		assert.NotContains(t, c.Call("apply", nil).Text, "The client is", "a folder of the same checkout is no move")
		assert.FileExists(t, filepath.Join(side, "in-side"))
		assert.NoFileExists(t, w.Path("in-side"))

		roots.moveTo()
		assert.Equal(t, "in-side\nsub\n", c.Sh("ls"), "a client that names no root is where it was")

		roots.moveTo(w.Project)
		assert.Contains(t, c.Try("read", args{"path": "in-side"}).Text, "The client is now in "+w.Project, "a failure tells it too")
		assert.Equal(t, "in-main\nsub\n", c.Sh("ls"))
	})
}
