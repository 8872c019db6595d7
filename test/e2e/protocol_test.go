package e2e_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"sandbox-mcp/test/e2e"
)

func TestEveryRevision(t *testing.T) {
	w := world(t)
	for _, revision := range []string{"2024-11-05", "2025-03-26", "2025-06-18", e2e.Legacy, e2e.Modern} {
		c := w.ServeTo(e2e.ClientOptions{Revision: revision})
		assert.Equal(t, revision, c.Hello.ProtocolVersion)
		assert.Contains(t, c.Hello.Instructions[:250], "apply")
		listed, err := c.MCP.ListTools(t.Context(), mcp.ListToolsRequest{})
		require.NoError(t, err)
		assert.Len(t, listed.Tools, 14)
		assert.Contains(t, c.Exec("echo hello").Text, "hello")
	}
}

func TestHandshakeNeedsNothing(t *testing.T) {
	w := shortWorld(t)
	w.Configure("polcy: {}\n")
	c := w.Serve()
	_, err := c.MCP.ListResources(t.Context(), mcp.ListResourcesRequest{})
	require.NoError(t, err)
	assert.NoDirExists(t, w.State)
	c.Try("exec", args{"command": "true"}).Refused(t, "invalid_argument", "polcy", "policy")

	w.Configure("{}\n")
	w.Put(w.State, "a file in the state folder's place")
	assert.True(t, c.Try("exec", args{"command": "true"}).Failed)
	require.NoError(t, os.Remove(w.State))
	assert.Equal(t, "recovered\n", c.Sh("echo recovered"))
}

func TestBadValuesAreNamed(t *testing.T) {
	c := world(t).Serve()
	for _, bad := range []struct {
		tool, code, word string
		args             args
	}{
		{"exec", "invalid_argument", "command", args{"command": " "}},
		{"exec", "invalid_argument", "NUL", args{"command": "a\x00b"}},
		{"exec", "invalid_argument", "timeout_seconds", args{"command": "true", "timeout_seconds": -1}},
		{"exec", "invalid_argument", "wait_seconds", args{"command": "true", "wait_seconds": -1}},
		{"exec", "invalid_argument", "env", args{"command": "true", "env": args{"A=B": "c"}}},
		{"exec", "invalid_argument", "../x", args{"command": "true", "sandbox": "../x"}},
		{"exec", "not_found", "typo", args{"command": "true", "sandbox": "typo"}},
		{"exec", "not_found", "nowhere", args{"command": "true", "cwd": "nowhere"}},
		{"exec", "limit_exceeded", "MiB", args{"command": "echo " + strings.Repeat("x", 2<<20)}},
		{"process", "invalid_argument", "process", args{"action": "wait"}},
		{"process", "invalid_argument", "input", args{"action": "input", "process": "p"}},
		{"process", "invalid_argument", "input", args{"action": "wait", "process": "p", "input": "x"}},
		{"process", "invalid_argument", "offset", args{"action": "output", "process": "p", "offset": -1}},
		{"process", "not_found", "nope", args{"action": "kill", "process": "nope"}},
		{"read", "invalid_argument", "path", args{"path": ""}},
		{"read", "invalid_argument", "limit", args{"path": "a", "limit": -1}},
		{"read", "invalid_argument", "outside", args{"path": "/etc/passwd", "checkpoint": "base"}},
		{"read", "not_found", "absent.txt", args{"path": "absent.txt"}},
		{"write", "invalid_argument", "mode", args{"path": "a", "content": "", "mode": "rwx"}},
		{"write", "invalid_argument", "base64", args{"path": "a", "content": "!", "encoding": "base64"}},
		{"edit", "invalid_argument", "old_text", args{"path": "a", "old_text": "", "new_text": "b"}},
		{"search", "invalid_argument", "pattern", args{"pattern": "("}},
		{"snapshot", "invalid_argument", "previous", args{"label": "previous"}},
		{"snapshot", "not_found", "gone.txt", args{"artifacts": []string{"gone.txt"}}},
		{"restore", "invalid_argument", "checkpoint", args{"checkpoint": ""}},
		{"restore", "not_found", "nothing", args{"checkpoint": "nothing"}},
		{"history", "invalid_argument", "limit", args{"limit": -1}},
		{"history", "not_found", "typo", args{"sandbox": "typo"}},
		{"diff", "invalid_argument", "offset", args{"offset": -1}},
		{"diff", "invalid_argument", "../other", args{"paths": []string{"../other"}}},
		{"apply", "invalid_argument", "paths", args{"paths": []string{""}}},
		{"sandbox", "not_found", "typo", args{"action": "destroy", "name": "typo"}},
		{"sandbox", "not_found", "huge", args{"action": "create", "name": "x", "pool": "huge"}},
		{"preview", "invalid_argument", "port", args{"port": 70000}},
	} {
		c.Try(bad.tool, bad.args).Refused(t, bad.code, bad.word)
	}
	assert.Empty(t, c.Sh("ls -A"))
}

func TestSlowCallsBlockNoOther(t *testing.T) {
	c := world(t).Serve()
	c.Sh("mkfifo /tmp/gate")
	const slow = 120 // more than mcp-go's own transport has workers
	var calls errgroup.Group
	for range slow {
		calls.Go(func() error {
			_, err := c.MCP.CallTool(t.Context(), e2e.Request("exec", args{"command": "exec 3<>/tmp/gate; echo >> /tmp/waiting; read -r -N1 -u3", "wait_seconds": 600}))
			return err
		})
	}
	release := fmt.Sprintf(`until [ "$(cat /tmp/waiting | wc -l)" = %d ]; do sleep 0.05; done; printf %%0%dd 0 > /tmp/gate`, slow, slow)
	require.Equal(t, new(0), c.Call("exec", args{"command": release, "wait_seconds": 600}).ExitCode)
	require.NoError(t, calls.Wait())
}

func TestCancelEndsTheCommandAndKeepsItsWork(t *testing.T) {
	onBothRevisions(t, func(t *testing.T, revision string) {
		w := world(t)
		c, sleep := w.ServeTo(e2e.ClientOptions{Revision: revision}), e2e.UniqueSleep()
		ctx, cancel := context.WithCancel(t.Context())
		var call errgroup.Group
		call.Go(func() error {
			_, err := c.MCP.CallTool(ctx, e2e.Request("exec", args{"command": "touch begun; " + sleep + "; true"}))
			return err
		})
		w.Await("it starts", func() bool { return e2e.Running(sleep) })
		cancel()
		require.Error(t, call.Wait())
		w.Await("it ends", func() bool { return !e2e.Running(sleep) })
		w.Await("its change is in the history", func() bool { return strings.Contains(c.Call("history", nil).Text, "touch begun") })
	})
}

func TestProgressOfASlowStart(t *testing.T) {
	onBothRevisions(t, func(t *testing.T, revision string) {
		w := world(t)
		w.Configure("workspace: {setup: ['true']}\n")
		c := w.ServeTo(e2e.ClientOptions{Revision: revision})
		request := e2e.Request("exec", args{"command": "true"})
		request.Params.Meta = &mcp.Meta{ProgressToken: "mine"}
		_, err := c.MCP.CallTool(t.Context(), request)
		require.NoError(t, err)
		w.Await("progress arrives", func() bool { return len(c.Notifications("notifications/progress")) > 0 })
		assert.Equal(t, "mine", c.Notifications("notifications/progress")[0].Params.AdditionalFields["progressToken"])
	})
}

func TestBrokenAndOversizedLinesAreSurvived(t *testing.T) {
	p := world(t).Start()
	replies := bufio.NewScanner(p.Stdout)
	exchange := func(line string) string {
		_, err := fmt.Fprintln(p.Stdin, line)
		require.NoError(t, err)
		require.True(t, replies.Scan())
		require.True(t, json.Valid(replies.Bytes()))
		return replies.Text()
	}
	exchange(`{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"raw","version":"1"}}}`)
	assert.Contains(t, exchange("not json"), "-32700")
	assert.Contains(t, exchange(`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"write","arguments":{"path":"a","content":"`+
		strings.Repeat("x", 17<<20)+`"}}}`), `"code":"limit_exceeded"`)
	assert.Contains(t, exchange(`{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"exec","arguments":{"command":"ls; echo alive"}}}`), `"stdout":"alive\n"`)
}

func TestSignalsAreAFinish(t *testing.T) {
	w := world(t)
	w.Configure("lifecycle: {on_abort: destroy, snapshot: after-run}\n")
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		c := w.Serve()
		c.Sh(fmt.Sprintf("touch %d", signal))
		c.Process.Signal(signal)
		assert.Zero(t, c.Process.Cmd.ProcessState.ExitCode())
	}
	c := w.Serve()
	assert.Equal(t, "15\n2\n", c.Sh("ls"))
	assert.Len(t, c.Call("history", nil).Checkpoints, 3)
}
