package e2e_test

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

func TestTheHostIsOutOfSight(t *testing.T) {
	w := shortWorld(t)
	key := w.Put(w.Home+"/.ssh/id_test", "CANARY-FILE")
	w.Env = append(w.Env, "SOME_API_KEY=CANARY-ENV")
	require.NoError(t, os.Symlink(key, w.Path("link")))
	c := w.Serve()
	seen := c.Exec("env; cat link "+key).Text + c.Try("read", args{"path": "link"}).Text + c.Try("read", args{"path": key}).Text +
		c.Try("read", args{"path": "link", "checkpoint": "project"}).Text
	assert.Contains(t, seen, "SANDBOX_MCP_ID="+strings.TrimSpace(w.Run("key")))
	assert.NotContains(t, seen, "CANARY")
	c.Try("write", args{"path": "link", "content": "overwritten"})
	assert.Equal(t, "CANARY-FILE", w.Get(key))
}

func TestNothingOutlivesAKilledServer(t *testing.T) {
	w := world(t)
	c, sleep := w.Serve(), e2e.UniqueSleep()
	c.Sh(sleep + " &")
	w.Await("it starts", func() bool { return e2e.Running(sleep) })
	c.Process.Signal(os.Kill)
	w.Await("it ends", func() bool { return !e2e.Running(sleep) })
}

func TestSecretsAreMaskedEverywhere(t *testing.T) {
	const secret = "s3cr3t-value-123"
	w := world(t)
	w.Env = append(w.Env, "SOURCE="+secret)
	w.Configure("workspace: {secrets: {TOKEN: {env: SOURCE}}}\npolicy: {default: allow, commands: {deny: ['rm *']}}\n")
	c := w.Serve()
	used := c.Exec(`echo "${#TOKEN} $TOKEN" | tee file "name-$TOKEN"`)
	assert.Equal(t, "16 ***\n", used.Stdout)
	results := []e2e.Result{
		used,
		c.Call("exec", args{"command": "touch typed; sleep 100 # " + secret, "background": true}),
		c.Call("process", args{"action": "list"}),
		c.Call("read", args{"path": "file"}),
		c.Call("read", args{"path": "."}),
		c.Call("search", args{"pattern": "s3"}),
		c.Call("snapshot", args{"label": secret, "note": secret}),
		c.Call("history", nil),
		c.Call("diff", nil),
		c.Try("apply", nil).Refused(t, "approval_required"),
		c.Try("read", args{"path": secret}).Refused(t, "not_found"),
		c.Try("exec", args{"command": "rm " + secret}).Refused(t, "denied"),
		c.Try("sandbox", args{"action": "destroy"}).Refused(t, "approval_required"),
	}
	for _, result := range results {
		whole, err := json.Marshal(result.Raw)
		require.NoError(t, err)
		assert.NotContains(t, string(whole), secret)
	}
	assert.NotContains(t, w.Run("audit", "--json")+w.Run("approvals")+w.Run("exec", "--", "cat file"), secret)
	assert.Contains(t, w.Run("diff"), secret, "a person's own patch is exact")
}

func TestLocalSaysThatItIsNotIsolated(t *testing.T) {
	w := world(t)
	w.Put("a.txt", "mine\n")
	w.Configure("provider: local\n")
	c := w.Serve()
	c.Try("exec", args{"command": "true"}).Refused(t, "approval_required")

	w.Configure("provider: local\n" + e2e.OpenPolicy)
	assert.Contains(t, c.Call("write", args{"path": w.Path("a.txt"), "content": "copy\n"}).Text, "No isolation")
	assert.Equal(t, "copy\n", c.Call("exec", args{"command": "cat a.txt", "cwd": w.Project}).Stdout)
	assert.Equal(t, "mine\n", w.Get("a.txt"))
	assert.Contains(t, c.Call("sandbox", args{"action": "list"}).Text, "no isolation")
}

func TestStrategyNoneWorksInPlace(t *testing.T) {
	w := repository(t)
	w.Configure("workspace: {strategy: none}\n" + e2e.OpenPolicy)
	c := w.Serve()
	c.Call("snapshot", args{"label": "start"})
	c.Sh("rm old.txt")
	assert.NoFileExists(t, w.Path("old.txt"))
	c.Try("apply", nil).Refused(t, "invalid_argument")
	c.Try("pull", nil).Refused(t, "invalid_argument")

	for _, checkpoint := range []string{"start", "previous"} {
		pending := c.Try("restore", args{"checkpoint": checkpoint}).Refused(t, "approval_required")
		assert.Contains(t, w.Run("approvals"), "old.txt")
		w.Run("approve", pending.Approval)
		c.Call("restore", args{"checkpoint": checkpoint})
		if checkpoint == "start" {
			assert.Equal(t, "old\n", w.Get("old.txt"))
		}
	}
	c.Call("sandbox", args{"action": "destroy"})
	assert.Equal(t, lines(), w.Get("a.txt"))
}
