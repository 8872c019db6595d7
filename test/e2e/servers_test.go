package e2e_test

import (
	"strings"
	"syscall"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

func ownName(c *e2e.Client) string { return c.Call("sandbox", args{"action": "info"}).Name }

func TestEachServerHasItsOwnSandbox(t *testing.T) {
	w := world(t)
	idle, first, second := w.ServeOwnSandbox(), w.ServeOwnSandbox(), w.ServeOwnSandbox()
	_, err := idle.MCP.ListResources(t.Context(), mcp.ListResourcesRequest{})
	require.NoError(t, err)
	idle.Call("sandbox", args{"action": "list"})

	assert.Contains(t, first.Call("snapshot", args{"label": "start"}).Text, `the sandbox "default".`)
	assert.Empty(t, first.Exec("echo done > done.txt").Notices)
	assert.Contains(t, second.Exec("echo half > half.txt").Text, "--sandbox default-2")
	assert.Equal(t, map[string]string{"done.txt": "added"}, first.Call("diff", nil).Changes())
	first.Call("restore", args{"checkpoint": "start"})
	assert.Equal(t, "half\n", second.Sh("cat *.txt"))
	assert.Contains(t, second.Call("diff", args{"sandbox": "default"}).Text, "not this session's own")

	first.Call("sandbox", args{"action": "fork", "name": "default-3"})
	assert.Equal(t, "default-4", ownName(idle))
}

func TestAServerThatNamesItsSandboxKeepsOthersOut(t *testing.T) {
	w := world(t)
	named := w.Serve("--sandbox", "default")
	assert.Empty(t, named.Exec("echo shared > work").Notices)
	assert.Equal(t, "default-2", ownName(w.ServeOwnSandbox()))
	assert.Equal(t, "shared\n", w.Serve("--sandbox", "default").Sh("cat work"))
}

func TestARunLeavesAServersSandboxAlone(t *testing.T) {
	w := harnessWorld(t, "")
	c := w.ServeOwnSandbox()
	c.Sh("true")
	assert.Contains(t, w.Try("run", "codex", "--", "touch made").Stderr, "sandbox-mcp apply --sandbox default-2")
	assert.Empty(t, c.Call("diff", nil).Changes())
}

func TestARestartedServerIsToldOfEarlierWork(t *testing.T) {
	w := world(t)
	first, second := w.ServeOwnSandbox(), w.ServeOwnSandbox()
	first.Sh("touch one")
	second.Sh("touch two")
	first.Process.Signal(syscall.SIGKILL)
	second.Process.Close()
	notices := strings.Join(w.ServeOwnSandbox().Exec("true").Notices, "\n")
	assert.Contains(t, notices, `"default". From before, it has unapplied work in 1 file (one)`)
	assert.Contains(t, notices, "unapplied work in: default-2")
}

func TestTheCommandLineDoesNotGuessBetweenAgents(t *testing.T) {
	w := world(t)
	first, second := w.ServeOwnSandbox(), w.ServeOwnSandbox()
	first.Sh("touch one")
	second.Sh("touch two")
	refused := w.Try("apply")
	assert.NotZero(t, refused.Code)
	assert.Contains(t, refused.Stderr, "default has unapplied work in 1 file (one)")
	assert.Contains(t, refused.Stderr, "default-2 has unapplied work in 1 file (two)")
	assert.NoFileExists(t, w.Path("one"))

	w.Run("apply", "--sandbox", "default")
	for _, command := range []string{"diff", "apply"} {
		exit := w.Try(command)
		assert.Zero(t, exit.Code)
		assert.Contains(t, exit.Stderr, "--sandbox default-2")
	}
	assert.FileExists(t, w.Path("one"))
	assert.NoFileExists(t, w.Path("two"))
	w.Run("apply", "--sandbox", "default-2")
	assert.NotContains(t, w.Try("diff").Stderr, "default-2")
}
