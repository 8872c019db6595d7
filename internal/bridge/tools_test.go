package bridge_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/bridge"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func TestHostTools(t *testing.T) {
	t.Parallel()
	for _, revision := range []string{e2e.Legacy, e2e.Modern} {
		h := start(t, allowAll+`bridge:
  tools:
    `+sayTool+`
    input: {command: [cat], input: {n: {type: integer}}}
    fail: {command: [sh, -c, "echo out; echo err >&2; exit 3"]}
    leak: {command: [sh, -c, 'echo $A $TEST_KEY $MODE'], env: {A: {env: TEST_KEY}, MODE: plain}}
    long: {command: [seq, "200000"]}
    missing: {command: [no-such-program]}
`)
		c := h.connect("", e2e.ClientOptions{Revision: revision})
		assert.Equal(t, []string{"fail", "input", "leak", "long", "missing", "say"}, toolNames(t, c))
		assert.Equal(t, "host says a; $(b)", c.Call("say", e2e.Args{"text": "a; $(b)"}).Text)
		assert.JSONEq(t, `{"n": 9007199254740993}`, c.Call("input", e2e.Args{"n": 9007199254740993}).Text)
		assert.Equal(t, "*** *** plain\n", c.Call("leak", nil).Text)

		failed := c.Call("fail", nil)
		assert.Equal(t, 3, *failed.ExitCode)
		assert.Equal(t, "out\n[stderr]\nerr\n[exit code 3]\n", failed.Text)
		long := c.Call("long", nil)
		assert.True(t, long.Truncated)
		assert.Regexp(t, `(?s)^1\n.*cut.*200000\n$`, long.Text)

		c.Try("say", e2e.Args{"text": "--version"}).Refused(t, "invalid_argument", "text", "option")
		c.Try("sya", nil).Refused(t, "not_found", "sya")
		c.Try("missing", nil).Refused(t, "unavailable", "no-such-program")
		ended := h.audit(audit.HostTool)
		require.Len(t, ended, 6)
		assert.Len(t, h.audit(audit.Decision), 6)
	}
}

func TestTheConfigurationIsReadForEachCall(t *testing.T) {
	t.Parallel()
	h := start(t, allowAll)
	c := h.client()
	assert.Empty(t, toolNames(t, c))
	h.configure(allowAll + "bridge: {tools: {" + sayTool + "}}")
	c.Call("say", e2e.Args{"text": "a"})
	h.configure("bridge: [")
	assert.Contains(t, c.Call("say", e2e.Args{"text": "a"}).Text, "no longer loads")
	h.configure("policy: {host_tools: {deny: [say]}}\nbridge: {tools: {" + sayTool + "}}")
	c.Try("say", e2e.Args{"text": "a"}).Refused(t, "denied")
}

func TestGivingUpEndsTheProcessGroup(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	sleep := e2e.UniqueSleep()
	command := fmt.Sprintf(`[sh, -c, "echo started; %s & wait"]`, sleep)
	h := start(t, allowAll+"bridge: {timeout: 1h, tools: {brief: {timeout: 2s, command: "+command+"}, slow: {command: "+command+"}}}")
	c, gone := h.client(), func() bool { return !e2e.Running(sleep) }
	result := c.Call("brief", nil)
	assert.True(t, result.TimedOut)
	assert.Contains(t, result.Text, "timed out")
	eventually(t, gone)

	for _, giveUp := range []func(cancel func()){func(cancel func()) { cancel() }, func(func()) { assert.NoError(t, h.Close(t.Context())) }} {
		ctx, cancel := context.WithCancel(t.Context())
		go func() { _, _ = c.MCP.CallTool(ctx, e2e.Request("slow", nil)) }()
		eventually(t, func() bool { return !gone() })
		giveUp(cancel)
		eventually(t, gone)
		cancel()
	}
	assert.Len(t, h.audit(audit.HostTool), 3)
}

const markTool = "bridge: {tools: {mark: {command: [touch, '{name}'], input: {name: {}}}}}"

func TestAnApprovalCoversOneExactCall(t *testing.T) {
	t.Parallel()
	h := start(t, markTool)
	// The caller offers to approve its own call, and is never asked.
	c := h.connect("", e2e.ClientOptions{Elicit: e2e.Answer(mcp.ElicitationResponseActionAccept, e2e.Args{"approve": true})})
	a := e2e.Args{"name": "a"}
	h.approve(c.Try("mark", a).Refused(t, "approval_required").Approval)
	c.Try("mark", e2e.Args{"name": "b"}).Refused(t, "approval_required")
	made, _ := os.ReadDir(h.project)
	assert.Empty(t, made)
	c.Call("mark", a)
	assert.FileExists(t, filepath.Join(h.project, "a"))

	h.approve(c.Try("mark", a).Refused(t, "approval_required").Approval)
	h.configure("bridge: {tools: {mark: {command: [rm, '{name}'], input: {name: {}}}}}")
	c.Try("mark", a).Refused(t, "approval_required")
}

func TestATrustedClientAsksThePerson(t *testing.T) {
	t.Parallel()
	for _, revision := range []string{e2e.Legacy, e2e.Modern} {
		h := newHost(t, markTool).open(bridge.RemoteOptions{Elicit: true})
		try := func(elicit e2e.Elicitor) e2e.Result {
			return h.connect("", e2e.ClientOptions{Revision: revision, Elicit: elicit}).Try("mark", e2e.Args{"name": "a"})
		}
		try(nil).Refused(t, "approval_required")
		try(e2e.Answer(mcp.ElicitationResponseActionCancel, nil)).Refused(t, "approval_required")
		try(e2e.Answer(mcp.ElicitationResponseActionAccept, e2e.Args{})).Refused(t, "approval_required")
		try(e2e.Answer(mcp.ElicitationResponseActionAccept, e2e.Args{"approve": false})).Refused(t, "denied")
		assert.NoFileExists(t, filepath.Join(h.project, "a"))
		assert.False(t, try(e2e.Answer(mcp.ElicitationResponseActionAccept, e2e.Args{"approve": true})).Failed)
		assert.FileExists(t, filepath.Join(h.project, "a"))
	}
}
