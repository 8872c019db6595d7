package bridge

import (
	"bytes"
	"context"
	"crypto/rand"
	"io"
	"net/http"
	"net/url"
	"sync"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/tools/elicit"
	"sandbox-mcp/internal/tools/keepalive"
	"sandbox-mcp/internal/tools/reply"
)

const (
	instructions = "These tools run on the user's machine, outside the sandbox. Only the user can grant an approval: " +
		"ask them, then repeat the same call."

	// dispatcher is the one tool that the protocol server knows. The real ones follow the
	// configuration, and differ from one call to the next.
	dispatcher = "dispatch"

	maxSessions = 256
)

// A calledName is the tool that a request named, on its way to the dispatcher.
type calledName string

// queryKey holds the query of a request's URL in its context.
type queryKey struct{}

func queryOf(ctx context.Context) url.Values {
	query, _ := ctx.Value(queryKey{}).(url.Values)
	return query
}

func (e *endpoint) mcpHandler() http.Handler {
	hooks := &server.Hooks{}
	hooks.AddAfterListTools(func(ctx context.Context, _ any, _ *mcp.ListToolsRequest, result *mcp.ListToolsResult) {
		result.Tools, _ = e.list(ctx)
		if queryOf(ctx).Has(permissionQuery) {
			result.Tools = append(result.Tools, permissionDefinition())
		}
	})
	hooks.AddBeforeCallTool(func(_ context.Context, _ any, request *mcp.CallToolRequest) {
		request.Params.Name, request.Params.Arguments = dispatcher, calledName(request.Params.Name)
	})
	protocol := server.NewMCPServer("sandbox-mcp-bridge", e.version,
		server.WithInstructions(instructions), server.WithToolCapabilities(false), server.WithRecovery(), server.WithHooks(hooks))
	protocol.AddTool(mcp.NewTool(dispatcher), e.dispatch)
	return server.NewStreamableHTTPServer(protocol,
		server.WithSessionIdManager(&sessions{open: map[string]bool{}}), server.WithDisableStreaming(true),
		server.WithDisableLocalhostProtection(true), // the endpoint has checked Host, and knows its public name
		server.WithMaxRequestBodyBytes(maxRequest), server.WithStreamableHTTPLogger(e.log))
}

func (e *endpoint) serveMCP(w http.ResponseWriter, r *http.Request, body []byte) {
	stream, finish := keepalive.Wrap(w, e.keepAlive)
	defer finish()
	r = r.WithContext(context.WithValue(r.Context(), queryKey{}, r.URL.Query()))
	r.Body = io.NopCloser(bytes.NewReader(body))
	e.mcp.ServeHTTP(stream, r)
}

func (e *endpoint) dispatch(ctx context.Context, request mcp.CallToolRequest) (*mcp.CallToolResult, error) {
	name, _ := request.Params.Arguments.(calledName)
	if name == PermissionTool {
		return e.permit(ctx, request), nil
	}
	var result *mcp.CallToolResult
	var err error
	call := func() (*mcp.CallToolResult, error) { return e.call(ctx, string(name), request.Params.RawArguments) }
	if e.approver != nil {
		result, err = elicit.Run(ctx, e.approver.service, e.approver.caller, request, call)
	} else {
		result, err = call()
	}
	if err != nil {
		return reply.Failure(err), nil
	}
	return result, nil
}

// sessions names the sessions of the older revisions. It accepts any name, since another process may
// have given it. Each costs memory, so past a limit clients are served without one.
type sessions struct {
	mu   sync.Mutex
	open map[string]bool
}

func (s *sessions) Generate() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.open) >= maxSessions {
		return ""
	}
	id := rand.Text()
	s.open[id] = true
	return id
}

func (*sessions) Validate(string) (terminated bool, err error) { return false, nil }

func (s *sessions) Terminate(id string) (refused bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.open, id)
	return false, nil
}

func flush(w http.ResponseWriter) { _ = http.NewResponseController(w).Flush() }
