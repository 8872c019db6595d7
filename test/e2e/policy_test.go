package e2e_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

const askForTouch = "policy: {default: allow, commands: {ask: ['touch *']}}\n"

func TestDenyBeatsAskBeatsAllow(t *testing.T) {
	w := shortWorld(t)
	w.Configure(`
workspace: {scripts: {hello: echo from-script, wipe: touch wiped}}
policy: {commands: {allow: ['touch *', 'ls *', hello], ask: ['touch ask*'], deny: [touch ask-not, wipe, 'sudo *']}}
`)
	c := w.Serve()
	c.Try("exec", args{"command": "touch first && sudo ls"}).Refused(t, "denied", "sudo *")
	assert.Empty(t, c.Call("sandbox", args{"action": "list"}).Sandboxes, "a refused call makes no sandbox")
	c.Sh("touch fine")
	c.Try("exec", args{"command": "touch ask-me"}).Refused(t, "approval_required")
	c.Try("exec", args{"command": "touch ask-me", "sandbox": "typo"}).Refused(t, "not_found")
	c.Try("exec", args{"command": "touch ask-not"}).Refused(t, "denied")
	c.Try("exec", args{"command": "touch wiped"}).Refused(t, "denied", "wipe")
	c.Try("exec", args{"command": "ls", "env": args{"LD_PRELOAD": "x"}}).Refused(t, "approval_required")
	c.Try("exec", args{"command": "sh", "stdin": "sudo ls"}).Refused(t, "denied")
	assert.Equal(t, "from-script\n", c.Sh("hello"))
	assert.Equal(t, "from-script\n", w.Run("exec", "--", "hello"))
	assert.Contains(t, w.Try("exec", "--", "sudo", "ls").Stderr, "sudo *")
	assert.Equal(t, "fine\n", c.Sh("ls -A"))

	audit := w.Run("audit")
	for _, want := range []string{"sudo ls", "deny", "touch fine", "mcp:e2e"} {
		assert.Contains(t, audit+w.Run("audit", "--json"), want)
	}
}

func TestFileWrites(t *testing.T) {
	w := world(t)
	w.Put("a.txt", "old")
	w.Configure("policy: {default: allow, capabilities: {file_write: deny}}\n")
	c := w.Serve()
	write, edit := args{"path": "a.txt", "content": "new"}, args{"path": "a.txt", "old_text": "new", "new_text": "newer"}
	c.Try("write", write).Refused(t, "denied")
	c.Try("edit", edit).Refused(t, "denied")
	c.Try("exec", args{"command": "echo new > a.txt"}).Refused(t, "denied")
	assert.NotZero(t, w.Try("cp", w.Path("a.txt"), ":b.txt").Code)
	assert.Equal(t, "old", c.Sh("cat *"))

	w.Configure("policy: {default: allow, capabilities: {file_write: ask}}\n")
	w.Run("approve", c.Try("write", write).Approval)
	c.Try("write", args{"path": "a.txt", "content": "other"}).Refused(t, "approval_required")
	c.Call("write", write)
	w.Run("approve", c.Try("edit", edit).Approval)
	c.Call("edit", edit)
	assert.Equal(t, "newer", c.Sh("cat a.txt"))
}

func TestElicitation(t *testing.T) {
	onBothRevisions(t, func(t *testing.T, revision string) {
		w := world(t)
		w.Configure(askForTouch)
		var answer atomic.Pointer[mcp.ElicitationResponse]
		var prompt atomic.Value
		c := w.ServeTo(e2e.ClientOptions{Revision: revision, Elicit: func(asked mcp.ElicitationParams) mcp.ElicitationResponse {
			prompt.Store(asked.Message)
			return *answer.Load()
		}})
		for code, answers := range map[string][]mcp.ElicitationResponse{
			"denied": {{Action: "accept", Content: args{"approve": false}}, {Action: "decline", Content: args{"approve": true}}},
			"approval_required": {
				{Action: "cancel"},
				{Action: "accept"},
				{Action: "accept", Content: args{"approve": "true"}},
				{Action: "accept", Content: args{"Approve": true}},
			},
		} {
			for _, reply := range answers {
				answer.Store(&reply)
				c.Try("exec", args{"command": "touch no"}).Refused(t, code)
			}
		}
		answer.Store(&mcp.ElicitationResponse{Action: "accept", Content: args{"approve": true}})
		c.Sh("echo \x1b[2J\n\n\ntouch yes")
		assert.Equal(t, "yes\n", c.Sh("ls"))
		first, _, _ := strings.Cut(prompt.Load().(string), "\n")
		assert.Contains(t, first, "touch yes")
		assert.NotContains(t, prompt.Load(), "\x1b")
	})
}

func TestAReplyCountsOnceAndOnlyForWhatWasAsked(t *testing.T) {
	w := world(t)
	w.Configure(askForTouch)
	c := w.ServeTo(e2e.ClientOptions{Elicit: e2e.Answer("cancel", nil), More: []client.ClientOption{client.WithManualInputRoundTrips()}})
	asked, err := c.MCP.CallTool(t.Context(), e2e.Request("exec", args{"command": "touch asked"}))
	require.NoError(t, err)
	require.True(t, asked.NeedsInput())
	withYes := func(command, state string) e2e.Result {
		request := e2e.Request("exec", args{"command": command})
		request.Params.RequestState, request.Params.InputResponses = state, mcp.InputResponses{}
		for id := range asked.InputRequests {
			request.Params.InputResponses[id] = mcp.NewElicitationInputResponse(mcp.ElicitationResult{
				ElicitationResponse: mcp.ElicitationResponse{Action: "accept", Content: args{"approve": true}},
			})
		}
		raw, err := c.MCP.CallTool(t.Context(), request)
		require.NoError(t, err)
		return e2e.Parse(t, raw)
	}
	withYes("touch other", asked.RequestState).Refused(t, "approval_required")
	id := withYes("touch asked", "forged").Refused(t, "approval_required").Approval
	withYes("touch asked", id).Refused(t, "approval_required")
	assert.Empty(t, c.Sh("ls"))
	assert.False(t, withYes("touch asked", asked.RequestState).Failed)
	withYes("touch asked", asked.RequestState).Refused(t, "approval_required")
}

func TestApprovalsOnTheCommandLine(t *testing.T) {
	w := world(t)
	w.Configure(askForTouch)
	c, touch := w.Serve(), args{"command": "touch a"}
	pending := c.Try("exec", touch).Refused(t, "approval_required", "sandbox-mcp approve")
	assert.Contains(t, w.Run("approvals"), "touch a")
	w.Run("approve", pending.Approval)
	c.Try("exec", args{"command": "touch b"}).Refused(t, "approval_required")
	c.Try("exec", args{"command": "touch a", "cwd": "/tmp"}).Refused(t, "approval_required")
	c.Call("exec", args{"command": "touch a", "sandbox": "default"})

	w.Run("deny", c.Try("exec", touch).Refused(t, "approval_required").Approval)
	c.Try("exec", touch).Refused(t, "denied")

	w.Run("approve", "--always", c.Try("exec", touch).Refused(t, "approval_required").Approval)
	for range 3 {
		c.Call("exec", touch)
	}
	c.Try("exec", args{"command": "touch b"}).Refused(t, "approval_required")
}

func TestAnEditTakesEffectAndABrokenOneIsReported(t *testing.T) {
	w := world(t)
	w.Configure(e2e.OpenPolicy)
	c := w.Serve()
	c.Sh("id")
	w.Configure("policy: {default: allow, commands: {deny: [id]}}\nworkspace: {env: {NEW: value}}\n")
	c.Try("exec", args{"command": "id"}).Refused(t, "denied")
	assert.Equal(t, "value\n", c.Sh("echo $NEW"))
	w.Configure("policy: {default: allow, commands: {denny: [id]}}\n")
	c.Try("exec", args{"command": "id"}).Refused(t, "denied", "denny")
	assert.NotContains(t, c.Exec("true").Text, "denny", "a note is given once")
}

func TestAFoundFileNeedsTrust(t *testing.T) {
	w := world(t)
	w.Put("sandbox-mcp.yaml", "hooks: {on_ready: [touch, "+w.Root+"/reached]}\n")
	c := w.Serve()
	c.Try("exec", args{"command": "true"}).Refused(t, "denied", "sandbox-mcp trust")
	assert.NoFileExists(t, w.Root+"/reached")
	w.Run("trust", "--yes")
	c.Sh("true")
	assert.FileExists(t, w.Root+"/reached")
}

func origin(t *testing.T) string {
	t.Helper()
	server := testenv.Origin(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") }))
	return server.Listener.Addr().String()
}

func TestNetworkGate(t *testing.T) {
	w := shortWorld(t)
	testenv.NeedProgram(t, "curl")
	allowed, asked, other := origin(t), origin(t), origin(t)
	configure := func(allow string) {
		w.Configure(fmt.Sprintf("workspace: {setup: ['curl -fsS %s > fetched']}\npolicy: {default: allow, hosts: {allow: ['%s'], ask: ['%s']}}\n", allowed, allow, asked))
	}
	configure(allowed)
	c := w.Serve()
	assert.Equal(t, "hello", c.Sh("cat fetched"), "a forwarded port is ready for the set-up")

	const curl = `curl -fsS --noproxy "" -x "$HTTP_PROXY" `
	for _, tunnel := range []string{"", "--proxytunnel "} {
		assert.Equal(t, "hello", c.Sh(curl+tunnel+allowed))
		refused := c.Exec(curl + tunnel + other)
		assert.Contains(t, refused.Text, "The connection to "+other+" was refused")
		assert.Empty(t, refused.Approvals)
	}

	waiting := c.Exec(curl + asked)
	require.Len(t, waiting.Approvals, 1)
	assert.Contains(t, waiting.Text, "sandbox-mcp approve "+waiting.Approvals[0].Approval)
	w.Run("approve", waiting.Approvals[0].Approval)
	assert.Equal(t, "hellohello", c.Sh(curl+asked+"; "+curl+asked))
	assert.Contains(t, w.Try("exec", "--", curl+other).Stderr, "was refused", "the server's proxy serves another process's command")

	configure(other)
	assert.Equal(t, "hello", c.Sh("curl -fsS "+other))
	assert.NotEqual(t, new(0), c.Exec("curl -fsS "+allowed).ExitCode)

	configure(allowed)
	w.Run("rm", "--force")
	assert.Len(t, c.Exec(curl+asked).Approvals, 1, "a grant ends with its sandbox")
}
