package e2e_test

import (
	"fmt"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

func TestHostServiceIsOffered(t *testing.T) {
	t.Parallel()
	port, hits := helloServer(t)
	curl := fmt.Sprintf("curl -fsS localhost:%d", port)
	w := e2e.New(t)
	c := w.Serve()
	assert.Empty(t, c.Exec(curl+" || true").Approvals)
	assert.Empty(t, c.Exec(fmt.Sprintf("echo built for localhost:%d; false", port)).Approvals)
	offered := c.Exec(curl).Approvals
	require.Len(t, offered, 1)
	assert.Equal(t, port, offered[0].Port)
	// This complaint has no port in it.
	assert.Equal(t, offered, c.Exec(fmt.Sprintf(`python3 -c 'import socket; p = %d; socket.socket().connect(("localhost", p))' 2>&1 | tail -1; false`, port)).Approvals)
	assert.Zero(t, hits.Load())

	w.Run("approve", offered[0].ID)
	assert.Equal(t, "hello", c.Sh(curl))
	c.Call("sandbox", e2e.Args{"action": "fork", "name": "fork"})
	assert.Equal(t, "hello", c.Call("exec", e2e.Args{"sandbox": "fork", "command": curl}).Stdout)

	c.Call("sandbox", e2e.Args{"action": "create", "name": "other"})
	offered = c.Call("exec", e2e.Args{"sandbox": "other", "command": curl}).Approvals
	require.Len(t, offered, 1)
	w.Run("approve", "--always", offered[0].ID)
	assert.Equal(t, "hello", w.Run("exec", "--sandbox", "third", "--", curl))
}

func TestHostServiceIsAskedAboutInTheClient(t *testing.T) {
	t.Parallel()
	for _, revision := range []string{e2e.Legacy, e2e.Modern} {
		for _, yes := range []bool{true, false} {
			port, hits := helloServer(t)
			curl := fmt.Sprintf("curl -fsS 127.0.0.1:%d", port)
			prompts := make(chan string, 10)
			c := e2e.New(t).ServeTo(e2e.ClientOptions{Revision: revision, Elicit: func(p mcp.ElicitationParams) mcp.ElicitationResponse {
				prompts <- p.Message
				return e2e.Answer(mcp.ElicitationResponseActionAccept, e2e.Args{"approve": yes})(p)
			}})
			first, second := c.Exec(curl), c.Exec(curl)
			require.Len(t, prompts, 1)
			assert.Contains(t, <-prompts, curl)
			assert.Empty(t, append(first.Approvals, second.Approvals...))
			if yes {
				assert.Contains(t, first.Text, "Run the command again")
				assert.Equal(t, "hello", second.Stdout)
			} else {
				assert.Contains(t, first.Text, "The user refused")
				assert.Zero(t, hits.Load())
			}
		}
	}
}

func TestOwnAndDeniedPortsAreNotOffered(t *testing.T) {
	t.Parallel()
	denied, _ := helloServer(t)
	w := e2e.New(t)
	w.Configure(fmt.Sprintf("policy: {default: allow, hosts: {deny: ['localhost:%d']}}\n", denied))
	c := w.Serve()
	preview, err := url.Parse(c.Call("preview", e2e.Args{"port": 8000}).URL)
	require.NoError(t, err)
	for _, port := range []any{denied, preview.Port()} {
		result := c.Exec(fmt.Sprintf("curl -fsS 127.0.0.1:%v", port))
		assert.Empty(t, result.Approvals)
		assert.NotContains(t, result.Text, "service")
	}
}

func TestWhatIsAbsentIsExplained(t *testing.T) {
	t.Parallel()
	w := e2e.New(t)
	w.Env = append(w.Env, "SHOP_TOKEN=hunter2hunter2", "DOCKER_HOST=unix://"+w.Root+"/none")
	shared := w.Put("../shared.env", "A=1\n")
	require.NoError(t, os.Symlink("../shared.env", w.Path("settings")))
	w.Put("../lib/go.mod", "module lib\n")
	w.Put("go.mod", "module shop\nreplace lib => ../lib\n")
	w.Put("Makefile", "all:\n\tsudo deploy $(SHOP_TOKEN)\n")
	c := w.Serve()
	c.Sh("true")
	report := w.Try("doctor").Stdout
	for command, remedy := range map[string]string{
		"cat settings":              fmt.Sprintf("workspace.mounts: [%q]", shared),
		"cat ../lib/go.mod":         fmt.Sprintf("workspace.mounts: [%q]", w.Root+"/lib"),
		"set -u; echo $SHOP_TOKEN":  "workspace.secrets: {SHOP_TOKEN: {env: SHOP_TOKEN}}",
		"PATH=/nowhere; sudo -n id": "set `image`",
	} {
		assert.Contains(t, report, remedy)
		assert.Empty(t, c.Exec("("+command+"); true").Notices, "it succeeded")
		notices := c.Exec(command).Notices
		require.Len(t, notices, 1, command)
		assert.Contains(t, notices[0], remedy)
		assert.NotContains(t, report+notices[0], "hunter2")
		assert.Empty(t, c.Exec(command).Notices, "it was said before")
	}
	assert.Empty(t, c.Exec("cat nothing; echo $OTHER_TOKEN; false").Notices)
	assert.Contains(t, w.Try("exec", "--", "cat settings").Stderr, "workspace.mounts")
	assert.NotContains(t, w.Try("exec", "--", "cat settings").Stderr, "workspace.mounts")

	w.Configure(fmt.Sprintf("workspace: {mounts: [%q, %q], secrets: {SHOP_TOKEN: {env: SHOP_TOKEN}}}\n", shared, w.Root+"/lib"))
	c.Process.Close()
	assert.Equal(t, "A=1\nmodule lib\n", w.Run("exec", "--", `test "$SHOP_TOKEN" && cat settings ../lib/go.mod`))
	assert.Equal(t, 1, strings.Count(w.Try("doctor").Stdout, "Makefile"), "only sudo is left")
	assert.NotContains(t, w.Try("doctor").Stdout, "workspace.mounts")
}

func TestAFailedSetUpIsExplained(t *testing.T) {
	t.Parallel()
	w := e2e.New(t)
	w.Env = append(w.Env, "SHOP_TOKEN=hunter2hunter2")
	w.Configure("workspace: {setup: ['test -n \"$SHOP_TOKEN\"']}\n")
	assert.Contains(t, w.Serve().Try("exec", e2e.Args{"command": "true"}).Text, "{env: SHOP_TOKEN}")
}
