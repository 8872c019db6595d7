package bridge

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"sandbox-mcp/internal/bridge/route"
	"sandbox-mcp/internal/bridge/upstream"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/config/secrets"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

const (
	mcpPath        = "/mcp"
	tokenPath      = "/token"
	shellPath      = "/" + scriptName
	permissionPath = "/permission"
	routePath      = "/route/"

	// clientName stands for the bridge in approvals and the audit log.
	clientName = "bridge"

	maxRequest    = 16 << 20
	maxInFlight   = 8 * maxRequest // bytes of one sandbox's requests
	maxHeaders    = 64 << 10
	maxForm       = 4 << 10
	headerTimeout = 30 * time.Second
	idleTimeout   = 2 * time.Minute
	// maxCalls is how many tools one sandbox may run at once. More wait their turn.
	maxCalls = 16
)

// An endpoint is the bridge for one sandbox.
type endpoint struct {
	link      *service.Link
	tokens    *auth.BridgeTokens
	base      string // the URL that callers know, without a slash at its end
	version   string
	log       *slog.Logger
	approver  *approver               // nil unless the client may answer approvals
	keepAlive time.Duration           // zero is the usual interval
	ownRoutes map[string]config.Route // besides those of the configuration

	// The first request makes these.
	built     sync.Once
	address   *url.URL
	mcp       http.Handler
	servers   *upstream.Set
	transport *http.Transport
	slots     chan struct{}
	memory    *semaphore.Weighted
}

// An approver is a client that puts approvals to a person, with the service that takes their replies.
type approver struct {
	service *service.Service
	caller  service.Caller
}

// serve answers until the listener fails. It then ends every call and server, and waits for them.
func (e *endpoint) serve(listener net.Listener) error {
	ctx, cancel := context.WithCancel(context.Background())
	var connections sync.WaitGroup
	server := &http.Server{
		Handler: e, BaseContext: func(net.Listener) context.Context { return ctx },
		ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaders,
		ErrorLog: slog.NewLogLogger(e.log.Handler(), slog.LevelDebug),
		ConnState: func(_ net.Conn, state http.ConnState) {
			switch state {
			case http.StateNew:
				connections.Add(1)
			case http.StateClosed, http.StateHijacked:
				connections.Done()
			}
		},
	}
	err := server.Serve(listener)
	cancel()
	_ = server.Close() // It can only repeat the listener's error.
	connections.Wait()
	if e.servers != nil {
		e.servers.Close()
		e.transport.CloseIdleConnections()
	}
	return err
}

func (e *endpoint) build() {
	e.address, _ = url.Parse(e.base) // It comes from a listener, a tunnel or the checked configuration.
	e.transport = &http.Transport{
		Proxy: http.ProxyFromEnvironment, DialContext: (&net.Dialer{Timeout: headerTimeout}).DialContext, ForceAttemptHTTP2: true,
		TLSHandshakeTimeout: headerTimeout, IdleConnTimeout: time.Minute, MaxIdleConnsPerHost: maxCalls, MaxResponseHeaderBytes: maxHeaders,
	}
	e.servers = upstream.NewSet(e.version, e.transport, e.link.Secrets)
	e.slots, e.memory = make(chan struct{}, maxCalls), semaphore.NewWeighted(maxInFlight)
	e.mcp = e.mcpHandler()
}

// ServeHTTP does without a mux, which would answer a path that holds ".." with a redirect.
func (e *endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	e.built.Do(e.build)
	if !auth.KnownHost(r.Host, auth.HostName(e.address.Host)) || !auth.FromOrigin(r, e.address.Scheme+"://"+e.address.Host) {
		refuse(w, http.StatusForbidden, errs.Denied.Errorf("the request's Host or Origin is not the bridge's own; web pages cannot call it"))
		return
	}
	path := r.URL.EscapedPath()
	// The user's proxy may or may not take the public URL's own path off.
	if rest, ok := strings.CutPrefix(path, e.address.EscapedPath()+"/"); ok {
		path = "/" + rest
	}
	if rest, ok := strings.CutPrefix(path, routePath); ok {
		e.serveRoute(w, r, rest)
		return
	}
	if path == tokenPath {
		e.serveToken(w, r)
		return
	}
	if !admitted(w, e.tokens.Check(r.Context(), auth.Access, auth.Bearer(r))) {
		return
	}
	switch strings.TrimSuffix(path, "/") {
	case mcpPath:
		e.withBody(w, r, e.serveMCP)
	case shellPath:
		e.withBody(w, r, e.serveShell)
	case permissionPath:
		e.withBody(w, r, e.servePermission)
	default:
		refuse(w, http.StatusNotFound, errs.NotFound.Errorf("the bridge has no such path; MCP is at %s", mcpPath))
	}
}

// withBody reads a request whole, so that keep-alives may follow. Requests wait for room in memory first.
func (e *endpoint) withBody(w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter, *http.Request, []byte)) {
	size := r.ContentLength
	if size < 0 || size > maxRequest {
		size = maxRequest
	}
	if e.memory.Acquire(r.Context(), size) != nil {
		return
	}
	defer e.memory.Release(size)
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequest))
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		refuse(w, http.StatusRequestEntityTooLarge, errs.LimitExceeded.Errorf("the request is over the limit of %d MiB; send less", maxRequest>>20))
	} else if err != nil {
		refuse(w, http.StatusBadRequest, errs.InvalidArgument.Errorf("read the request: %w", err))
	} else {
		serve(w, r, body)
	}
}

// admitted answers a request whose token did not pass. A store that is down must not look like a
// revocation, or clients would throw good tokens away.
func admitted(w http.ResponseWriter, err error) bool {
	switch {
	case errors.Is(err, auth.ErrInvalidToken):
		w.Header().Set("WWW-Authenticate", `Bearer error="invalid_token"`)
		refuse(w, http.StatusUnauthorized, err)
	case err != nil:
		refuse(w, http.StatusServiceUnavailable, errs.Unavailable.Errorf("the host cannot check tokens now; try again"))
	}
	return err == nil
}

// serveToken takes the refresh token as OAuth's form has it, or as the bearer.
func (e *endpoint) serveToken(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodPost {
		w.Header().Set("Allow", http.MethodPost)
		refuse(w, http.StatusMethodNotAllowed, errs.InvalidArgument.Errorf("POST the refresh token to get an access token"))
		return
	}
	r.Body = http.MaxBytesReader(w, r.Body, maxForm)
	refresh := r.PostFormValue("refresh_token")
	if refresh == "" {
		refresh = auth.Bearer(r)
	}
	access, err := e.tokens.Refresh(r.Context(), refresh)
	if admitted(w, err) {
		answer(w, http.StatusOK, struct {
			Token     string `json:"access_token"`
			Type      string `json:"token_type"`
			ExpiresIn int    `json:"expires_in"`
		}{access, "Bearer", int(auth.RefreshedLifetime.Seconds())})
	}
}

func refuse(w http.ResponseWriter, status int, err error) { answer(w, status, service.FailureOf(err)) }

func answer(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // The caller has gone.
}

// routeURL carries its own token, since the only credential that a model's client sends is its made-up key.
func (e *endpoint) routeURL(grant auth.Grant, name string) string {
	return e.base + routePath + grant.Route + "/" + name
}

// serveRoute takes the escaped path after [routePath].
func (e *endpoint) serveRoute(w http.ResponseWriter, r *http.Request, path string) {
	key, path, _ := strings.Cut(path, "/")
	if !admitted(w, e.tokens.Check(r.Context(), auth.Route, key)) {
		return
	}
	name, _, _ := strings.Cut(path, "/")
	if err := e.forward(w, r, name, path[len(name):]); err != nil {
		refuse(w, statusOf(err), err)
	}
}

func (e *endpoint) forward(w http.ResponseWriter, r *http.Request, name, path string) error {
	loaded, err := e.link.Config()
	if err != nil {
		return err
	}
	settings, known := e.ownRoutes[name]
	why := "the user's run has this route"
	if !known {
		settings, known = loaded.Config.Bridge.Routes[name]
		why = "the configuration has this route"
	}
	if !known {
		return errs.NotFound.Errorf("the bridge has no route %q; only the user can add one, under bridge.routes", text.Shorten(name, maxQuoted))
	}
	var request *route.Request
	_, err = service.Perform(r.Context(), e.link, service.Step[struct{}]{
		Config: loaded, Client: clientName, Tool: "route", OnHost: true, From: r.RemoteAddr,
		Judge: func() (_ gate.Action, err error) {
			request, err = route.Prepare(settings, r, path)
			subject := r.Method + " " + name + path
			return gate.Action{Subject: subject, Verdict: policy.Allowed(subject, why)}, err
		},
		// The answer is a stream, which is masked as it passes.
		Run: func(*mask.Masker) (struct{}, *audit.Entry, error) {
			return struct{}{}, nil, request.Forward(w, e.transport, secrets.ForRoute(settings))
		},
	})
	return err
}

func statusOf(err error) int {
	switch {
	case errors.Is(err, route.ErrNoSecret): // A model's client would try a 502 again for minutes, and show nothing.
		return http.StatusFailedDependency
	case errors.Is(err, errs.NotFound):
		return http.StatusNotFound
	case errors.Is(err, errs.InvalidArgument):
		return http.StatusBadRequest
	case errors.Is(err, errs.LimitExceeded):
		return http.StatusRequestEntityTooLarge
	}
	return http.StatusBadGateway
}
