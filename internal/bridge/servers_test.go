package bridge_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// serverArgument makes the test binary an MCP server.
const serverArgument = "be-a-server"

func usersServer() *server.MCPServer {
	s := server.NewMCPServer("users", "1")
	add := func(tool mcp.Tool, run func(context.Context, mcp.CallToolRequest) *mcp.CallToolResult) {
		s.AddTool(tool, func(ctx context.Context, r mcp.CallToolRequest) (*mcp.CallToolResult, error) { return run(ctx, r), nil })
	}
	add(mcp.NewTool("pid"), func(context.Context, mcp.CallToolRequest) *mcp.CallToolResult {
		return mcp.NewToolResultText(strconv.Itoa(os.Getpid()))
	})
	add(mcp.NewTool("act", mcp.WithDescription("Uses "+secret), mcp.WithString("how", mcp.Required()), mcp.WithNumber("size")), act)
	return s
}

func act(ctx context.Context, r mcp.CallToolRequest) *mcp.CallToolResult {
	switch r.GetString("how", "") {
	case "die":
		fmt.Fprintln(os.Stderr, "out of cheese")
		os.Exit(7)
	case "hang":
		<-ctx.Done()
	case "fail":
		return mcp.NewToolResultError("no, " + secret)
	case "long":
		return mcp.NewToolResultText(strings.Repeat("a", r.GetInt("size", 0)))
	case "structured":
		return &mcp.CallToolResult{StructuredContent: []string{secret}}
	}
	return &mcp.CallToolResult{Content: []mcp.Content{
		mcp.NewTextContent(os.Getenv("GIVEN") + r.Header.Get("X-Key")), mcp.NewImageContent("AAAA", "image/png"),
		mcp.NewResourceLink("file:///a", "a", "", ""), mcp.NewEmbeddedResource(mcp.TextResourceContents{URI: "file:///b", Text: "b"}),
	}}
}

func serveOnStdio() int {
	if server.ServeStdio(usersServer()) != nil {
		return 1
	}
	return 0
}

func stdioServer(t *testing.T, more string) string {
	self, err := os.Executable()
	require.NoError(t, err)
	return fmt.Sprintf("{command: [%q, %s], env: {GIVEN: {env: TEST_KEY}}, %s}", self, serverArgument, more)
}

func TestAServerOnStdio(t *testing.T) {
	t.Parallel()
	h := start(t, allowAll+"bridge: {servers: {broken: {command: ['false']}, my_docs: "+stdioServer(t, "")+"}}")
	c := h.client()
	assert.Equal(t, []string{"my_docs_act", "my_docs_pid"}, toolNames(t, c))
	listed := h.send(http.MethodPost, h.Access.URL, `{"jsonrpc":"2.0","id":1,"method":"tools/list"}`, "Authorization", "Bearer "+h.Access.Token)
	assert.Contains(t, listed.body, "Uses ***")
	act := func(how string, size int) e2e.Result { return c.Try("my_docs_act", e2e.Args{"how": how, "size": size}) }
	mixed := act("mixed", 0)
	assert.Contains(t, mixed.Text, "***\na: file:///a\nb")
	assert.Len(t, mixed.Raw.Content, 2)
	assert.Equal(t, `["***"]`, act("structured", 0).Text)
	assert.True(t, act("long", 100_000).Truncated)
	act("fail", 0).Refused(t, "internal", "no, ***")
	c.Try("my_docs_act", e2e.Args{"how": 1}).Refused(t, "invalid_argument", "how")
	c.Try("my_docs_other", nil).Refused(t, "not_found")
	c.Try("broken_tool", nil).Refused(t, "unavailable", "exit status 1")

	pid := func() int { n, _ := strconv.Atoi(c.Call("my_docs_pid", nil).Text); return n }
	ended := func(pid int) { eventually(t, func() bool { return syscall.Kill(pid, 0) != nil }) }
	first := pid()
	assert.Equal(t, first, pid())
	act("die", 0).Refused(t, "unavailable", "exit status 7", "out of cheese")
	act("long", 17<<20).Refused(t, "unavailable", "over the limit")
	second := pid()
	require.Positive(t, second)
	require.NoError(t, syscall.Kill(second, syscall.SIGKILL))
	ended(second)
	third := pid()

	h.configure(allowAll + "bridge: {servers: {my_docs: " + stdioServer(t, "timeout: 200ms") + "}}")
	act("hang", 0).Refused(t, "limit_exceeded", "timed out")
	h.configure(allowAll + "bridge: {servers: {other: " + stdioServer(t, "") + "}}")
	last, _ := strconv.Atoi(c.Call("other_pid", nil).Text)
	ended(third)
	require.NoError(t, h.Close(t.Context()))
	require.ErrorIs(t, syscall.Kill(last, 0), syscall.ESRCH)
}

func TestAServerThatStopsReadingStillTimesOut(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	h := start(t, allowAll+"bridge: {servers: {docs: "+stdioServer(t, "")+"}}")
	c := h.client()
	pid, err := strconv.Atoi(c.Call("docs_pid", nil).Text)
	require.NoError(t, err)
	require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
	// Its other threads go on until one has taken the signal.
	eventually(t, func() bool {
		stopped, _ := syscall.Wait4(pid, nil, syscall.WUNTRACED|syscall.WNOHANG, nil)
		return stopped == pid
	})
	h.configure(allowAll + "bridge: {servers: {docs: " + stdioServer(t, "timeout: 2s") + "}}")
	c.Try("docs_act", e2e.Args{"how": strings.Repeat("a", 1<<20)}).Refused(t, "limit_exceeded", "timed out")
	h.configure(allowAll + "bridge: {servers: {docs: " + stdioServer(t, "") + "}}")
	assert.NotEqual(t, strconv.Itoa(pid), c.Call("docs_pid", nil).Text)
}

func TestAServerOnHTTP(t *testing.T) {
	t.Parallel()
	for _, revision := range []string{e2e.Legacy, e2e.Modern} {
		var current atomic.Pointer[server.StreamableHTTPServer]
		restart := func() {
			current.Store(server.NewStreamableHTTPServer(usersServer(), server.WithStateful(true), server.WithStreamableHTTPProtocolVersions(revision)))
		}
		restart()
		remote := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { current.Load().ServeHTTP(w, r) }))
		h := start(t, fmt.Sprintf("policy: {host_tools: {allow: [docs_act]}}\nbridge: {servers: {docs: {url: %q, headers: {X-Key: {env: TEST_KEY}}}}}", remote.URL))
		c, mixed := h.client(), e2e.Args{"how": "mixed"}
		assert.Contains(t, c.Call("docs_act", mixed).Text, "***")
		c.Try("docs_pid", nil).Refused(t, "approval_required")
		restart()
		c.Call("docs_act", mixed)
		remote.Close()
		c.Try("docs_act", mixed).Refused(t, "unavailable", "docs")
	}
}
