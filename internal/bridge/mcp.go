package bridge

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/tools/elicit"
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
	stream := &eventWriter{ResponseWriter: w, header: http.Header{}}
	defer stream.finish()
	defer e.keepAliveWith(stream.keepAlive)()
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

const (
	// defaultKeepAlive is well within the minute after which many proxies drop a silent connection.
	defaultKeepAlive = 20 * time.Second
	eventStream      = "text/event-stream"
)

// keepAliveWith calls send at each keep-alive interval. Its stop waits for a send in progress.
func (e *endpoint) keepAliveWith(send func()) (stop func()) {
	ticker, done := time.NewTicker(cmp.Or(e.keepAlive, defaultKeepAlive)), make(chan struct{})
	var sending sync.WaitGroup
	sending.Go(func() {
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				send()
			case <-done:
				return
			}
		}
	})
	return func() {
		close(done)
		sending.Wait()
	}
}

// An eventWriter turns an MCP response that is slow to come into an event stream, in which comments
// keep the connection alive.
type eventWriter struct {
	http.ResponseWriter
	header http.Header // the handler's own, which it changes without the lock

	mu      sync.Mutex
	started bool // a status has been sent
	events  bool // and it announced an event stream
	wrap    bool // but the handler writes plain JSON
	held    bytes.Buffer
}

func (w *eventWriter) Header() http.Header { return w.header }

func (w *eventWriter) WriteHeader(status int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.start(status)
}

func (w *eventWriter) start(status int) {
	events := w.header.Get("Content-Type") == eventStream
	if !w.started {
		maps.Copy(w.ResponseWriter.Header(), w.header)
		w.ResponseWriter.WriteHeader(status)
		w.started, w.events = true, events
	}
	w.wrap = w.events && !events
}

func (w *eventWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.start(http.StatusOK)
	if w.wrap {
		return w.held.Write(p)
	}
	return w.ResponseWriter.Write(p)
}

func (w *eventWriter) Flush() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.started {
		flush(w.ResponseWriter)
	}
}

func (w *eventWriter) keepAlive() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.started {
		w.ResponseWriter.Header().Set("Content-Type", eventStream)
		w.ResponseWriter.Header().Set("Cache-Control", "no-cache")
		w.started, w.events = true, true
	}
	if w.events {
		_, _ = io.WriteString(w.ResponseWriter, ": waiting\n\n") // A caller that has gone ends the request's context.
		flush(w.ResponseWriter)
	}
}

// finish runs once the handler and the keep-alives have ended.
func (w *eventWriter) finish() {
	if message := bytes.TrimSpace(w.held.Bytes()); len(message) > 0 {
		_, _ = fmt.Fprintf(w.ResponseWriter, "event: message\ndata: %s\n\n", message)
	}
}

func flush(w http.ResponseWriter) { _ = http.NewResponseController(w).Flush() }
