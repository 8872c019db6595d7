package launch

import (
	"context"
	"crypto/subtle"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/service/egress"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/tools"
	"sandbox-mcp/internal/tools/elicit"
	"sandbox-mcp/internal/tools/reply"
	"sandbox-mcp/internal/tools/stdio"
)

const (
	// revision is the newest one of MCP in which a server can put a question outside a call of its own tools. The
	// client's own steps are no such calls.
	revision = "2025-11-25"

	headerTimeout = 10 * time.Second
)

// Tools are our MCP tools, acting as the launch's agent.
type Tools struct {
	launch *Launch
	mcp    *server.MCPServer
}

// NewTools returns the tools, apart from those that the client's own replace. Serve them in one of the two ways.
func (l *Launch) NewTools(instructions string, without ...string) Tools {
	s := tools.NewServer(l.Service, tools.Options{
		Version: l.Version, Log: l.Log, Instructions: instructions,
		Caller: func(context.Context) service.Caller { return l.Caller },
	})
	l.Go(func(ctx context.Context) {
		<-ctx.Done()
		s.Close()
	})
	s.MCP().DeleteTools(without...)
	s.MCP().AddNotificationHandler(string(mcp.MethodNotificationInitialized), func(ctx context.Context, _ mcp.JSONRPCNotification) {
		if session, ok := elicit.SessionOf(ctx); ok {
			l.asker.add(session)
		}
	})
	s.MCP().GetHooks().AddOnUnregisterSession(func(_ context.Context, session server.ClientSession) { l.asker.remove(session) })
	return Tools{l, s.MCP()}
}

// Guard has each tool call fail for as long as check does.
func (t Tools) Guard(check func() error) {
	t.mcp.Use(func(next server.ToolHandlerFunc) server.ToolHandlerFunc {
		return func(ctx context.Context, request mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			if err := check(); err != nil {
				return reply.Failure(err), nil
			}
			return next(ctx, request)
		}
	})
}

// ServeStream serves the tools on a stream that has proved to be the client's, until it or ctx ends.
func (t Tools) ServeStream(ctx context.Context, in io.Reader, out io.Writer) error {
	return stdio.Serve(server.WithSupportedProtocolVersions(ctx, []string{revision}), t.mcp, tools.MaxRequest, in, out)
}

// Handler serves the tools over HTTP, to a client that sends [Launch.Secret] as its bearer token.
func (t Tools) Handler() http.Handler {
	protocol := server.NewStreamableHTTPServer(t.mcp, server.WithStateful(true), server.WithStreamableHTTPProtocolVersions(revision),
		server.WithMaxRequestBodyBytes(tools.MaxRequest), server.WithStreamableHTTPLogger(t.launch.Log))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !t.launch.IsSecret(auth.Bearer(r)) {
			http.Error(w, "this needs the launch's secret", http.StatusForbidden)
			return
		}
		protocol.ServeHTTP(w, r)
	})
}

// IsSecret reports whether a connection knows the launch's secret.
func (l *Launch) IsSecret(given string) bool {
	return subtle.ConstantTimeCompare([]byte(given), []byte(l.Secret)) == 1
}

// ListenHTTP serves a handler until the launch ends, on a port of the loopback that no sandbox and no web page can
// reach. Other users of the machine can, so the handler must check [Launch.IsSecret].
func (l *Launch) ListenHTTP(handler http.Handler) (address string, _ error) {
	listener, err := egress.Listen(l.Places.StateDir, "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	web := &http.Server{ReadHeaderTimeout: headerTimeout, ErrorLog: slog.NewLogLogger(l.Log.Handler(), slog.LevelWarn)}
	web.BaseContext = func(net.Listener) context.Context { return l.ctx }
	web.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !auth.KnownHost(r.Host) || !auth.FromOrigin(r) {
			http.Error(w, "requests from web pages are refused", http.StatusForbidden)
			return
		}
		handler.ServeHTTP(w, r)
	})
	l.Go(func(context.Context) { _ = web.Serve(listener) }) // It ends with the shutdown.
	l.Go(func(ctx context.Context) {
		<-ctx.Done()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), headerTimeout)
		defer cancel()
		_ = web.Shutdown(ctx) // The requests have been cancelled, and this lets them record what they did.
	})
	return listener.Addr().String(), nil
}

// An asker puts one question at a time to the person behind the client.
type asker struct {
	turn chan struct{} // holds a value while a question is open

	mu sync.Mutex
	// sessions are those that are open and can show a form, oldest first. Codex has one for each conversation and subagent.
	sessions []server.SessionWithElicitation
}

func (a *asker) add(session server.SessionWithElicitation) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.sessions = append(a.sessions, session)
}

func (a *asker) remove(closed server.ClientSession) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.sessions = slices.DeleteFunc(a.sessions, func(session server.SessionWithElicitation) bool { return session.SessionID() == closed.SessionID() })
}

// newest returns nil if there is no session.
func (a *asker) newest() server.SessionWithElicitation {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.sessions) == 0 {
		return nil
	}
	return a.sessions[len(a.sessions)-1]
}

// ask is the launch's [service.Caller.Ask].
func (a *asker) ask(ctx context.Context, approval gate.Approval) (gate.Reply, error) {
	select {
	case a.turn <- struct{}{}:
		defer func() { <-a.turn }()
	case <-ctx.Done():
		return gate.Dismissed, ctx.Err()
	}
	session := a.newest()
	if session == nil {
		return gate.Dismissed, nil
	}
	return elicit.Put(ctx, session, approval)
}

// Ask puts an approval to the user in their client, and reports whether they gave it. It works at any time, also
// while a step runs. A no is errs.Denied. With false and no error the approval still waits, as when the client is
// headless.
func (l *Launch) Ask(ctx context.Context, approval gate.Approval) (bool, error) {
	state, err := l.Service.Offer(ctx, l.Caller, approval)
	if err != nil {
		return false, err
	}
	reply, err := l.asker.ask(ctx, approval)
	if err != nil {
		return false, err
	}
	return l.Service.Answer(ctx, l.Caller, approval, state, reply)
}

// WithApproval makes a call to the service. If that needs an approval, it asks the user, and on a yes calls again.
// Without an answer, the error tells the model how the user can approve.
func (l *Launch) WithApproval(ctx context.Context, call func() error) error {
	refusal := call()
	waiting, ok := errors.AsType[*gate.ApprovalError](refusal)
	if !ok {
		return refusal
	}
	approved, err := l.Ask(ctx, waiting.Approval)
	switch {
	case err != nil:
		return err
	case !approved:
		return refusal
	}
	return call()
}

// ServeNoTools stands in for an installed server that a launched client has started under another name. It has no
// tools, so that the agent does not get a second sandbox.
func ServeNoTools(ctx context.Context, version string, in io.Reader, out io.Writer) error {
	return stdio.Serve(ctx, server.NewMCPServer("sandbox-mcp", version, server.WithToolCapabilities(false)), tools.MaxRequest, in, out)
}
