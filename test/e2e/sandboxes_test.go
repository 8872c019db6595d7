package e2e_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func sandboxNames(c *e2e.Client) []string {
	var names []string
	for _, box := range c.Call("sandbox", args{"action": "list"}).Sandboxes {
		names = append(names, box.Name)
	}
	return names
}

func TestForksAreIndependentAndOneWins(t *testing.T) {
	w := shortRepository(t)
	c := w.Serve()
	c.Sh("echo shared > shared.txt")
	for _, name := range []string{"left", "right"} {
		assert.Equal(t, name, c.Call("sandbox", args{"action": "fork", "name": name}).Name)
		assert.Equal(t, "shared\n", c.Call("exec", args{"command": "cat shared.txt; echo " + name + " > choice.txt", "sandbox": name}).Stdout)
	}
	c.Try("sandbox", args{"action": "fork", "name": "left"}).Refused(t, "conflict")
	c.Call("sandbox", args{"action": "fork", "name": "early", "sandbox": "left", "checkpoint": "previous"})
	c.Call("sandbox", args{"action": "create", "name": "fresh"})
	assert.Equal(t, "a.txt\nold.txt\nshared.txt\n", c.Call("exec", args{"command": "ls", "sandbox": "early"}).Stdout)
	assert.Equal(t, "a.txt\nold.txt\n", c.Call("exec", args{"command": "ls", "sandbox": "fresh"}).Stdout)
	assert.Equal(t, []string{"default", "early", "fresh", "left", "right"}, sandboxNames(c))

	c.Call("apply", args{"sandbox": "right"})
	assert.Equal(t, "shared\nright\n", w.Get("shared.txt")+w.Get("choice.txt"))
	c.Call("sandbox", args{"action": "destroy", "name": "right"})
	c.Call("sandbox", args{"action": "destroy", "sandbox": "fresh"})
	assert.Equal(t, []string{"default", "early", "left"}, sandboxNames(c))
}

func TestDestroyingUnappliedWorkAsks(t *testing.T) {
	w := repository(t)
	c, destroy := w.Serve(), args{"action": "destroy"}
	c.Sh("echo one > work.txt")
	assert.Contains(t, w.Try("rm").Stderr, "--force")
	w.Run("approve", c.Try("sandbox", destroy).Refused(t, "approval_required", "work.txt").Approval)
	c.Sh("echo two > work.txt")
	w.Run("approve", c.Try("sandbox", destroy).Refused(t, "approval_required").Approval)
	c.Call("sandbox", destroy)
	assert.Empty(t, sandboxNames(c))

	c.Sh("test ! -e work.txt; " + commit + " --allow-empty -m Empty")
	c.Try("sandbox", destroy).Refused(t, "approval_required", "1 commit")
}

func TestStopKeepsTheFiles(t *testing.T) {
	w := world(t)
	c, sleep := w.Serve("--sandbox", "named"), e2e.UniqueSleep()
	info := c.Call("sandbox", args{"action": "info"})
	assert.Equal(t, []string{"named", "native", "running"}, []string{info.Name, info.Provider, info.Status})
	assert.Equal(t, info.Key+"\n", w.Run("key", "--sandbox", "named"))
	c.Sh("touch kept; " + sleep + " &")
	assert.JSONEq(t, "1", string(c.Call("sandbox", args{"action": "info"}).Processes))

	assert.Equal(t, "stopped", c.Call("sandbox", args{"action": "stop"}).Status)
	w.Await("it ends", func() bool { return !e2e.Running(sleep) })
	c.Call("history", nil)
	assert.Equal(t, "stopped", c.Call("sandbox", args{"action": "info"}).Status)
	assert.Equal(t, "running", c.Call("sandbox", args{"action": "start"}).Status)
	w.Run("stop", "named")
	assert.Equal(t, "kept\n", c.Sh("ls"))

	assert.Contains(t, w.Try("diff", "--sandbox", "typo").Stderr, "typo")
	c.Try("exec", args{"command": "true", "sandbox": "default"}).Refused(t, "not_found")
}

func TestLifecycles(t *testing.T) {
	w := world(t)
	c := w.Serve()
	c.Call("sandbox", args{"action": "create", "name": "once", "lifecycle": "oneshot"})
	assert.Contains(t, c.Call("exec", args{"command": "true", "sandbox": "once"}).Text, "destroyed")
	assert.Empty(t, sandboxNames(c))

	w.Run("exec", "--", "touch kept")
	w.Configure("lifecycle: {idle_timeout: 1s}\n")
	idle := w.Serve()
	idle.Try("exec", args{"command": "true"}) // It gives the sandbox the limit, which a pause within the call can reach.
	w.Await("the server cleans up", func() bool {
		return strings.Contains(idle.Call("sandbox", args{"action": "info"}).Text, "no environment")
	})
	assert.Equal(t, []string{"default"}, sandboxNames(idle), "it has unapplied work")
	w.Configure("")
	back := idle.Exec("ls")
	assert.Equal(t, "kept\n", back.Stdout)
	assert.Contains(t, back.Text, "rebuilt")
	idle.Process.Close()

	w.Configure("lifecycle: {destroy_on_complete: true}\n")
	w.Run("snapshot")
	assert.Equal(t, []string{"default"}, sandboxNames(c), "a snapshot is no run")
	w.Run("exec", "--", "true")
	assert.Empty(t, sandboxNames(c))
	w.Run("gc", "--grace", "0s")
	w.Run("verify")
}

func TestPools(t *testing.T) {
	w := world(t)
	w.Run("pool", "add", "small", "--max-total", "1")
	c := w.Serve()
	c.Sh("true")
	c.Call("sandbox", args{"action": "create", "name": "one", "pool": "small"})
	c.Try("sandbox", args{"action": "create", "name": "two", "pool": "small"}).Refused(t, "limit_exceeded", "max_total")
	assert.Len(t, c.Call("sandbox", args{"action": "list", "pool": "small"}).Sandboxes, 1)
	assert.Contains(t, w.Try("pool", "remove", "small").Stderr, "in use")
	w.Run("pool", "remove", "small", "--force")
	assert.NotContains(t, w.Run("pool", "list"), "small")
}

func listens(url string) bool {
	conn, err := net.Dial("tcp", strings.TrimPrefix(url, "http://"))
	return err == nil && conn.Close() == nil
}

func TestAPreviewTakesTheUsersPortOnlyIfAskedAndGivesItBack(t *testing.T) {
	const port, own = 18463, "http://127.0.0.1:18463"
	w := world(t)
	c := w.Serve()
	assert.Contains(t, c.Call("preview", args{"port": port, "close": true}).Text, "No preview")
	assert.Empty(t, c.Call("sandbox", args{"action": "list"}).Sandboxes, "closing makes no sandbox")
	url := c.Call("preview", args{"port": port}).URL
	assert.False(t, listens(own))
	c.Call("preview", args{"port": port, "close": true})
	assert.False(t, listens(url))

	assert.Equal(t, own, c.Call("preview", args{"port": port, "host_port": port}).URL)
	assert.Contains(t, w.Try("preview", "80", "--host-port", "18463").Stderr, "in use")
	w.Run("preview", "18463", "--close")
	assert.False(t, listens(own), "another process can close it")

	c.Call("preview", args{"port": port, "host_port": port})
	assert.True(t, listens(own))
	w.Run("stop")
	w.Await("the port is given up", func() bool { return !listens(own) })
}

func TestPreview(t *testing.T) {
	w := world(t)
	testenv.NeedProgram(t, "python3")
	testenv.NeedProgram(t, "curl")
	w.Put("index.html", "inside")
	c, port := w.Serve(), 18462
	early := c.Call("preview", args{"port": port})
	assert.Contains(t, early.Text, "Nothing runs")
	answers := func() bool {
		reply, err := http.Get(early.URL)
		require.NoError(t, err)
		defer reply.Body.Close()
		body, _ := io.ReadAll(reply.Body)
		return string(body) == "inside"
	}
	for range 2 {
		c.Call("sandbox", args{"action": "stop"})
		assert.False(t, listens(early.URL), "a stopped sandbox gives the port up")
		c.Call("exec", args{"command": fmt.Sprintf("python3 -m http.server --bind 127.0.0.1 %d", port), "background": true})
		assert.Equal(t, early.URL, c.Call("preview", args{"port": port}).URL)
		w.Await("the page is served", answers)
	}

	address := strings.Trim(strings.TrimPrefix(early.URL, "http://"), "/")
	w.Configure("policy: {default: allow, hosts: {allow: ['" + address + "']}}\n")
	assert.Contains(t, c.Exec(`curl -fsS --noproxy "" -x "$HTTP_PROXY" `+early.URL).Text, "was refused", "no rule opens a listener of our own")
}
