package e2e_test

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func TestACustomStrategyKeepsTheWorkspace(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	w := e2e.New(t)
	program, trees := w.Root+"/plugins/worktree", w.Root+"/trees"
	out, err := exec.Command("go", "build", "-o", program, "../../examples/worktree").CombinedOutput()
	require.NoError(t, err, "%s", out)
	w.Put("a", "1\n")
	w.Commit("start")
	w.Configure(fmt.Sprintf(`{workspace: {strategy: worktree}, policy: {default: allow, capabilities: {apply: allow}},
	  strategies: {allowed_prefixes: [%s/plugins], custom: {worktree: {command: [%s, %s]}}}}`, w.Root, program, trees))
	assert.Equal(t, "copy_on_write\nnone\nworktree (in use)\n", w.Run("strategies"))

	c := w.Serve()
	c.Sh("echo 2 >> a; ! echo gitdir: elsewhere > .git")
	c.Call("snapshot", e2e.Args{"label": "two"})
	c.Call("restore", e2e.Args{"checkpoint": "base"})
	assert.Equal(t, "1\n", c.Sh("cat a"))
	c.Call("restore", e2e.Args{"checkpoint": "two"})
	assert.Equal(t, "1\n", w.Get("a"))
	assert.Contains(t, w.Git("worktree", "list"), trees)
	assert.NotZero(t, w.Try("rm").Code, "the work is not applied yet")

	assert.Equal(t, map[string]string{"a": "modified"}, c.Call("apply", nil).Changes())
	assert.Equal(t, "1\n2\n", w.Get("a"))
	c.Try("pull", nil).Refused(t, "invalid_argument")
	w.Run("rm")
	assert.NotContains(t, w.Git("worktree", "list"), trees)
}
