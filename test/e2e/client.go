package e2e

import (
	"context"
	"io"
	"os"
	"os/exec"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/require"
)

// The revisions of MCP that differ most: the last with a handshake, and the first without.
const (
	Legacy = "2025-11-25"
	Modern = "2026-07-28"
)

// Args are the arguments of a tool. They are untyped so that a test can send wrong ones.
type Args map[string]any

// ClientOptions say what kind of client connects. The zero value is a modern one that cannot elicit.
type ClientOptions struct {
	Revision string
	Elicit   Elicitor
	Roots    []string // folders
	Flags    []string // for serve
	More     []client.ClientOption
	// OwnSandbox lets the server choose its sandbox. Otherwise it uses "default", unless a flag names another.
	OwnSandbox bool
}

// An Elicitor answers elicitations in place of a person.
type Elicitor func(mcp.ElicitationParams) mcp.ElicitationResponse

// Elicit implements client.ElicitationHandler.
func (e Elicitor) Elicit(_ context.Context, request mcp.ElicitationRequest) (*mcp.ElicitationResult, error) {
	return &mcp.ElicitationResult{ElicitationResponse: e(request.Params)}, nil
}

// Answer returns an elicitor that always gives this action and content.
func Answer(action mcp.ElicitationResponseAction, content Args) Elicitor {
	return func(mcp.ElicitationParams) mcp.ElicitationResponse {
		return mcp.ElicitationResponse{Action: action, Content: content}
	}
}

type roots []string

func (r roots) ListRoots(context.Context, mcp.ListRootsRequest) (*mcp.ListRootsResult, error) {
	listed := &mcp.ListRootsResult{Roots: []mcp.Root{}}
	for _, folder := range r {
		listed.Roots = append(listed.Roots, mcp.Root{URI: "file://" + folder})
	}
	return listed, nil
}

// A Client is an MCP client that is connected to a server.
type Client struct {
	MCP     *client.Client
	Hello   *mcp.InitializeResult
	Process *Process // nil if the server is not this client's own

	t             testing.TB
	mu            sync.Mutex
	notifications []mcp.JSONRPCNotification
}

// A Process is a running `sandbox-mcp serve`.
type Process struct {
	Stdin  io.WriteCloser
	Stdout io.Reader
	Cmd    *exec.Cmd

	wait func()
}

// Start starts a server on stdio, and leaves the talking to the test. If the test fails it shows the log.
func (w *World) Start(flags ...string) *Process {
	w.t.Helper()
	log, err := os.CreateTemp(w.Root, "serve-*.log")
	require.NoError(w.t, err)
	stdout, theirs, err := os.Pipe() // not StdoutPipe, which Wait would close under the reader
	require.NoError(w.t, err)
	defer theirs.Close()
	p := &Process{Cmd: w.Command(context.Background(), append([]string{"serve"}, flags...)...), Stdout: stdout}
	p.Cmd.Stdout, p.Cmd.Stderr = theirs, log
	p.Stdin, err = p.Cmd.StdinPipe()
	require.NoError(w.t, err)
	require.NoError(w.t, p.Cmd.Start())
	p.wait = sync.OnceFunc(func() { _ = p.Cmd.Wait() }) // ProcessState has the outcome
	w.t.Cleanup(func() {
		p.Close()
		_, _ = stdout.Close(), log.Close()
		if w.t.Failed() {
			w.t.Logf("the server's log:\n%s", w.Get(log.Name()))
		}
	})
	return p
}

// Close ends the server's input, as a client that quits does, and waits for it.
func (p *Process) Close() {
	_ = p.Stdin.Close()
	p.Wait()
}

// Signal sends the server a signal, and waits for it to end.
func (p *Process) Signal(signal os.Signal) {
	_ = p.Cmd.Process.Signal(signal) // it may have ended
	p.Wait()
}

// Wait waits for the server to end, and kills it if it takes too long.
func (p *Process) Wait() {
	timer := time.AfterFunc(Timeout, func() { _ = p.Cmd.Process.Kill() })
	defer timer.Stop()
	p.wait()
}

// Serve starts a server and connects a plain client.
func (w *World) Serve(flags ...string) *Client {
	w.t.Helper()
	return w.ServeTo(ClientOptions{Flags: flags})
}

// ServeOwnSandbox starts a server with no flags, as an agent's client does, and connects a plain client.
// The server chooses its sandbox.
func (w *World) ServeOwnSandbox() *Client {
	w.t.Helper()
	return w.ServeTo(ClientOptions{OwnSandbox: true})
}

// ServeTo starts a server and connects a client of some kind.
func (w *World) ServeTo(options ClientOptions) *Client {
	w.t.Helper()
	if !options.OwnSandbox && !slices.Contains(slices.Concat(w.Flags, options.Flags), "--sandbox") {
		options.Flags = slices.Concat(options.Flags, []string{"--sandbox", "default"})
	}
	p := w.Start(options.Flags...)
	c := Connect(w.t, transport.NewIO(p.Stdout, p.Stdin, nil), options)
	c.Process = p
	return c
}

// Connect connects a client over any transport.
func Connect(t testing.TB, over transport.Interface, options ClientOptions) *Client {
	t.Helper()
	settings := slices.Clone(options.More)
	if options.Revision != "" {
		settings = append(settings, client.WithProtocolVersion(options.Revision))
	}
	if options.Elicit != nil {
		settings = append(settings, client.WithElicitationHandler(options.Elicit))
	}
	if options.Roots != nil {
		settings = append(settings, client.WithRootsHandler(roots(options.Roots)))
	}
	c := &Client{MCP: client.NewClient(over, append(settings, client.WithDiscoverTimeout(Timeout))...), t: t}
	c.MCP.OnNotification(func(notification mcp.JSONRPCNotification) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.notifications = append(c.notifications, notification)
	})
	require.NoError(t, c.MCP.Start(t.Context()))
	t.Cleanup(func() { _ = c.MCP.Close() })
	var err error
	c.Hello, err = c.MCP.Initialize(t.Context(), mcp.InitializeRequest{
		Params: mcp.InitializeParams{ClientInfo: mcp.Implementation{Name: "e2e", Version: "1"}},
	})
	require.NoError(t, err)
	return c
}

// Request returns the request for a call, for a test that sends it by itself.
func Request(tool string, args Args) mcp.CallToolRequest {
	return mcp.CallToolRequest{Params: mcp.CallToolParams{Name: tool, Arguments: args}}
}

// Try calls a tool, which may fail.
func (c *Client) Try(tool string, args Args) Result {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(c.t.Context(), Timeout)
	defer cancel()
	raw, err := c.MCP.CallTool(ctx, Request(tool, args))
	require.NoError(c.t, err)
	return Parse(c.t, raw)
}

// Call calls a tool, which must succeed.
func (c *Client) Call(tool string, args Args) Result {
	c.t.Helper()
	result := c.Try(tool, args)
	require.False(c.t, result.Failed, "%s failed: %s", tool, result.Text)
	return result
}

// Exec runs a command, whatever its exit code.
func (c *Client) Exec(command string) Result {
	c.t.Helper()
	return c.Call("exec", Args{"command": command})
}

// Sh runs a command that must exit with 0, and returns its standard output.
func (c *Client) Sh(command string) string {
	c.t.Helper()
	result := c.Exec(command)
	require.Equal(c.t, new(0), result.ExitCode, result.Text)
	return result.Stdout
}

// Notifications returns those of a method that have arrived so far.
func (c *Client) Notifications(method string) []mcp.JSONRPCNotification {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(c.notifications), func(n mcp.JSONRPCNotification) bool { return n.Method != method })
}
