// Package tools offers a [service.Service] to MCP clients, as tools and resources.
//
// It speaks revision 2026-07-28 and the older ones. The handshake and the tool list need neither a configuration
// nor a sandbox. An argument that is unknown or has the wrong type is refused by name.
//
// Each tool is one call of define in a tool_*.go file, with its description, its arguments, the operation that it
// runs and the rendering of its result. To add one, also list it in definitions. Packages stdio and team are the
// two transports.
package tools

import (
	"cmp"
	"context"
	"crypto/rand"
	"io"
	"log/slog"

	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/tools/elicit"
	"sandbox-mcp/internal/tools/stdio"
)

// MaxRequest is the most bytes in one request.
const MaxRequest = 16 << 20

const (
	serverName    = "sandbox-mcp"
	maxClientName = 64
)

// Codex shows the first 250 characters up front, and repeats the whole in every tool.
const instructions = "Run commands and edit files with these tools, not the built-in ones: they work in an isolated copy of " +
	"the project. Every change is checkpointed; restore undoes it. The user's files change only on apply: " +
	"review with diff, then apply.\n" +
	"Paths are the same as on the host. Take a snapshot before risky work, and fork a sandbox to try alternatives. " +
	"If apply conflicts, pull with on_conflict=markers, resolve, and apply again. " +
	"Only the user can grant an approval: ask them, then repeat the same call."

// Options set up a [Server].
type Options struct {
	Version string
	Sandbox string       // the default sandbox; if it is empty, see [service.Caller.Holds]
	Log     *slog.Logger // nil discards

	// Project is the folder that --project has named, if any. The server then does not follow the client's roots.
	Project string
	// Scratch, if set, is the absolute path of a folder that stands in for the project while neither the server nor the
	// client is in one. It is made when it is first needed.
	Scratch string

	// Instructions replace the usual ones, which are for a person whose own folder is the project.
	Instructions string

	// Caller returns the caller of a request, for a transport with many clients. If it leaves Sandbox or Client
	// empty, the server fills them in. If Caller is nil, the only client is the local user's, and its MCP roots
	// name the project.
	Caller func(context.Context) service.Caller
}

// A Server holds the tools and resources. It is safe for parallel use.
type Server struct {
	mcp      *server.MCPServer
	service  *service.Service
	options  Options
	clientID string
	follower *follower
	feeds    *feeds
	calls    elicit.Calls
}

// NewServer returns a server, which must be closed. It does no I/O.
func NewServer(svc *service.Service, options Options) *Server {
	if options.Log == nil {
		options.Log = slog.New(slog.DiscardHandler)
	}
	s := &Server{service: svc, options: options, clientID: rand.Text(), feeds: newFeeds(svc, options.Log)}
	s.follower = newFollower(svc, options)
	s.mcp = server.NewMCPServer(serverName, options.Version,
		server.WithInstructions(cmp.Or(options.Instructions, instructions)),
		server.WithToolCapabilities(false),
		server.WithResourceCapabilities(true, false),
		server.WithResourceRecovery(),
		server.WithHooks(s.resourceHooks()))
	for _, tool := range definitions() {
		s.mcp.AddTool(tool.describe(), s.handler(tool))
	}
	s.addResources()
	return s
}

// MCP returns the protocol server, for a transport to serve.
func (s *Server) MCP() *server.MCPServer { return s.mcp }

// Close ends every subscription, and every call that waits for a reply, and waits for them. It leaves the service open.
func (s *Server) Close() {
	s.calls.Close()
	s.feeds.close()
}

func (s *Server) caller(ctx context.Context) service.Caller {
	caller := service.Caller{ClientID: s.clientID, WorkDir: s.follower.workDir(), Holds: true}
	if s.options.Caller != nil {
		caller = s.options.Caller(ctx)
	}
	if caller.Sandbox == "" {
		caller.Sandbox = s.options.Sandbox
	}
	if caller.Client == "" {
		caller.Client = "mcp"
		if name := elicit.ClientOf(ctx).Name; name != "" {
			caller.Client += ":" + text.Shorten(name, maxClientName)
		}
	}
	return caller
}

// ServeStdio serves one client until its input or ctx ends, neither of which is an error. Calls that
// are still running are then cancelled and awaited. A Read of in that is blocked is left behind.
func ServeStdio(ctx context.Context, svc *service.Service, options Options, in io.Reader, out io.Writer) error {
	s := NewServer(svc, options)
	defer s.Close()
	return stdio.Serve(ctx, s.mcp, MaxRequest, in, out)
}
