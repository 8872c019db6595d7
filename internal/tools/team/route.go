package team

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/tools/team/session"
)

const (
	mcpPath     = "/mcp"
	healthPath  = "/healthz"
	readyPath   = "/readyz"
	metricsPath = "/metrics"
)

// A route is a kind of request, as logs and metrics name it.
type route string

const (
	routeMCP     route = "mcp"
	routePreview route = "preview"
	routeOther   route = "other"
)

// An exchange is a response, with what the log says of it.
type exchange struct {
	http.ResponseWriter
	route  route
	status int
	token  *auth.TeamToken
	secret string      // of the token
	signIn auth.SignIn // zero unless the request has an access token
	err    error

	// A tool's call sets these.
	tool, outcome string
}

func (x *exchange) Unwrap() http.ResponseWriter { return x.ResponseWriter }

func (x *exchange) WriteHeader(status int) {
	x.status = status
	x.ResponseWriter.WriteHeader(status)
}

// Flush is for mcp-go, which does not unwrap.
func (x *exchange) Flush() { _ = http.NewResponseController(x.ResponseWriter).Flush() }

// Hijack is for the WebSocket library, which may not either.
func (x *exchange) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	x.status = http.StatusSwitchingProtocols
	return http.NewResponseController(x.ResponseWriter).Hijack()
}

func (s *Server) route(w http.ResponseWriter, r *http.Request) {
	if !s.handlers.TryRLock() {
		panic(http.ErrAbortHandler) // The server has stopped.
	}
	defer s.handlers.RUnlock()
	// The HTTP server reads on in a body that was refused, and must not wait for it for ever.
	if r.ContentLength != 0 {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(headerTimeout))
	}
	role := connectionOf(r.Context()).role
	label, isPreview := s.site.previewOf(r.Host)
	if isPreview = role.preview != "" || isPreview && !role.metrics; !isPreview && s.serveOperator(w, r, role) {
		return
	}
	x := &exchange{ResponseWriter: w, route: routeOther}
	defer s.logRequest(x, r, time.Now())
	switch {
	case isPreview:
		x.route = routePreview
		x.err = s.servePreview(x, r, cmp.Or(role.preview, label))
	case r.URL.Path == mcpPath && !role.metrics:
		x.route = routeMCP
		x.err = s.serveMCP(x, r)
	case s.isMetadata(r) && !role.metrics:
		x.err = s.serveMetadata(x, r)
	default:
		x.err = &refusal{status: http.StatusNotFound, err: errs.NotFound.Errorf("nothing is here; MCP is at %s", mcpPath)}
	}
	if x.err != nil {
		x.refuse(r)
	}
}

// logRequest logs and counts a finished request. It logs no path or header, since a preview's may hold its key or
// the secrets of the application.
func (s *Server) logRequest(x *exchange, r *http.Request, began time.Time) {
	status, level := cmp.Or(x.status, http.StatusOK), slog.LevelInfo
	s.metrics.request(x.route, status)
	fields := []slog.Attr{
		slog.String("route", string(x.route)), slog.String("method", r.Method[:min(len(r.Method), len(http.MethodOptions))]), slog.Int("status", status),
		slog.Float64("ms", float64(time.Since(began).Microseconds())/1000), slog.String("remote", r.RemoteAddr),
	}
	if x.token != nil {
		fields = append(fields, slog.String("user", x.token.User), slog.String("org", x.token.Org), slog.String("token_id", x.token.ID))
	}
	if x.tool != "" {
		fields = append(fields, slog.String("tool", x.tool), slog.String("outcome", x.outcome))
	}
	if x.err != nil {
		fields = append(fields, slog.String("error", x.err.Error()))
	}
	if x.err != nil && status >= http.StatusInternalServerError || x.outcome == string(errs.Internal) || x.outcome == string(errs.Corrupt) {
		level = slog.LevelError
	}
	s.log.LogAttrs(context.Background(), level, "request", fields...)
}

// A refusal is an error that the client may read. For any other error the client is told only that the server is
// unavailable, since it may not be authenticated.
type refusal struct {
	status     int
	retryAfter int // seconds
	challenge  string
	err        error
}

func (r *refusal) Error() string { return r.err.Error() }

func forbidden(message string) error {
	return &refusal{status: http.StatusForbidden, err: errs.Denied.Errorf("%s", message)}
}

func unauthorized(message string) error {
	return &refusal{status: http.StatusUnauthorized, challenge: plainChallenge, err: errs.Denied.Errorf("%s", message)}
}

func refusalOf(err error) *refusal {
	if refused, ok := errors.AsType[*refusal](err); ok {
		return refused
	}
	if refused, ok := errors.AsType[*session.Refusal](err); ok {
		return &refusal{status: refused.Status, err: refused}
	}
	return &refusal{status: http.StatusServiceUnavailable, retryAfter: 1, err: errs.Unavailable.Errorf(
		"the server cannot use its store or its configuration now, and did nothing; try again soon, or tell its operator")}
}

func (x *exchange) refuse(r *http.Request) {
	refused, header := refusalOf(x.err), x.Header()
	class := errs.ClassOf(refused.err)
	message := string(class) + ": " + refused.Error()
	if refused.retryAfter > 0 {
		header.Set("Retry-After", strconv.Itoa(refused.retryAfter))
	}
	if refused.challenge != "" {
		header.Set("WWW-Authenticate", refused.challenge)
	}
	if x.token == nil && r.ContentLength != 0 {
		header.Set("Connection", "close") // so that the answer does not wait for the body of an unauthenticated request
	}
	if x.route != routeMCP {
		http.Error(x, message, refused.status)
		return
	}
	header.Set("Content-Type", "application/json")
	x.WriteHeader(refused.status)
	code := mcp.INVALID_REQUEST
	if class == errs.Unavailable {
		code = mcp.INTERNAL_ERROR
	}
	data := struct {
		Code errs.Class `json:"code"`
	}{class}
	_ = json.NewEncoder(x).Encode(mcp.NewJSONRPCError(mcp.RequestId{}, code, message, data))
}
