// Package session is streamable HTTP for the MCP revisions that begin with initialize.
//
// It replaces mcp-go's own, whose sessions live in one process. Here a session is a record in the shared store, so
// any replica can serve any of its requests, and an answer or a cancellation that arrives at one replica reaches
// the call that waits for it on another. A session belongs to one tenant, and is unknown to all others.
package session

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/http"
	"slices"
	"sync"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// Header carries the session's id.
const Header = server.HeaderKeySessionID

// A Server is safe for parallel use.
type Server struct {
	mcp      *server.MCPServer
	draining context.Context

	mu     sync.Mutex
	locals map[key]*localSession
}

// NewServer returns a server. When draining ends, its listening streams end and its open questions
// count as dismissed, while calls go on.
func NewServer(draining context.Context, mcpServer *server.MCPServer) *Server {
	return &Server{mcp: mcpServer, draining: draining, locals: map[key]*localSession{}}
}

// A Refusal is a request that breaks the transport's rules.
type Refusal struct {
	Status  int
	Message string
}

func (r *Refusal) Error() string { return r.Message }
func (r *Refusal) Unwrap() error { return errs.InvalidArgument }

// errUnknown has the status that tells a client to initialize again.
var errUnknown = &Refusal{http.StatusNotFound, "the session is unknown or has ended; initialize a new one"}

// An envelope is what the transport needs to know of a message.
type envelope struct {
	ID     json.RawMessage `json:"id"`
	Method mcp.MCPMethod   `json:"method"`
	Result json.RawMessage `json:"result"`
	Error  json.RawMessage `json:"error"`
}

// Serve answers a request of a tenant, whose body the caller has bounded. If it fails it has written nothing.
//
// In these revisions a lost connection is no cancellation. So the request's context must outlast its connection, whose end
// closes dropped.
func (s *Server) Serve(w http.ResponseWriter, r *http.Request, dropped <-chan struct{}, records record.Store, tenant string) error {
	if version := r.Header.Get(mcp.HeaderProtocolVersion); version != "" && !mcp.IsValidProtocolVersion(version) {
		return &Refusal{http.StatusBadRequest, "the protocol version is not supported"}
	}
	stored := ref{key{tenant, r.Header.Get(Header)}, records}
	if r.Method == http.MethodPost {
		return s.post(w, r, dropped, stored)
	}
	local, _, err := s.load(r.Context(), stored)
	switch {
	case err != nil:
		return err
	case r.Method == http.MethodGet:
		s.listen(r.Context(), w, dropped, stored, local)
		return nil
	}
	if err := stored.table().Delete(r.Context(), stored.tenant, stored.id); err != nil {
		return err
	}
	s.Forget(stored.tenant, stored.id)
	w.WriteHeader(http.StatusOK)
	return nil
}

func (s *Server) post(w http.ResponseWriter, r *http.Request, dropped <-chan struct{}, stored ref) error {
	if kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind != jsonType {
		return &Refusal{http.StatusUnsupportedMediaType, "the Content-Type must be " + jsonType}
	}
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return err
	}
	var message envelope
	if json.Unmarshal(body, &message) != nil || message.Method == "" && message.Result == nil && message.Error == nil {
		return &Refusal{http.StatusBadRequest, "the body must be one JSON-RPC message"}
	}
	// mcp-go would serve this if its body named the newest revision. It would then escape both the session's limit
	// on subscriptions and the drain.
	if message.Method == mcp.MethodSubscriptionsListen {
		return &Refusal{http.StatusBadRequest, "a session has no subscriptions/listen; use resources/subscribe"}
	}
	ctx := r.Context()
	if message.Method == mcp.MethodInitialize && message.ID != nil {
		return s.initialize(ctx, w, stored, body)
	}
	local, current, err := s.load(ctx, stored)
	switch {
	case err != nil:
		return err
	case message.Method == "":
		err = stored.answer(ctx, message)
	case message.Method == mcp.MethodNotificationCancelled:
		err = stored.cancel(ctx, paramsOf(body).RequestID)
	case message.ID != nil:
		return s.call(ctx, w, dropped, stored, local, current, message, body)
	}
	if err == nil {
		local.wake()
		w.WriteHeader(http.StatusAccepted)
	}
	return err
}

type params struct {
	RequestID json.RawMessage `json:"requestId"`
	URI       string          `json:"uri"`
}

// paramsOf leaves a field that is missing or mistyped empty.
func paramsOf(body []byte) params {
	var message struct {
		Params params `json:"params"`
	}
	_ = json.Unmarshal(body, &message)
	return message.Params
}

func (s *Server) initialize(ctx context.Context, w http.ResponseWriter, stored ref, body []byte) error {
	stored.id = rand.Text()
	c := newClient(stored.id, &state{})
	response := s.mcp.HandleMessage(s.mcp.WithContext(ctx, c), body)
	if _, accepted := response.(mcp.JSONRPCResponse); accepted {
		if err := stored.create(ctx, c.state); err != nil {
			return err
		}
		w.Header().Set(Header, stored.id)
	}
	(&stream{w: w}).finish(response)
	return nil
}

// load reads a session's record, and returns it together with the session's part on this replica.
func (s *Server) load(ctx context.Context, stored ref) (*localSession, *state, error) {
	if stored.id == "" {
		return nil, nil, &Refusal{http.StatusBadRequest, "the request has no " + Header + "; send initialize first"}
	}
	current, err := stored.getAndTouch(ctx)
	if err != nil {
		return nil, nil, err
	}
	s.mu.Lock()
	local := s.locals[stored.key]
	if local == nil {
		local = newLocalSession(s.mcp, stored.id)
		if err := s.mcp.RegisterSession(ctx, local.client); err != nil && !errors.Is(err, server.ErrSessionExists) {
			s.mu.Unlock()
			return nil, nil, err
		}
		s.locals[stored.key] = local
	}
	s.mu.Unlock()
	local.syncSubscriptions(ctx, current)
	return local, current, nil
}

// Forget releases what this replica holds for a session. The session itself does not end.
func (s *Server) Forget(tenant, id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if local := s.locals[key{tenant, id}]; local != nil {
		delete(s.locals, key{tenant, id})
		s.mcp.UnregisterSession(context.Background(), id)
		local.wake()
	}
}

const (
	queuedNotifications = 16
	maxClientName       = 128
)

// A client is a session as mcp-go sees it. Each request has its own, so that a call's notifications
// and questions travel on that call's stream.
type client struct {
	id            string
	state         *state
	notifications chan mcp.JSONRPCNotification
}

func newClient(id string, current *state) *client {
	return &client{id: id, state: current, notifications: make(chan mcp.JSONRPCNotification, queuedNotifications)}
}

func (c *client) SessionID() string { return c.id }
func (*client) Initialize()         {}
func (*client) Initialized() bool   { return true }

func (c *client) NotificationChannel() chan<- mcp.JSONRPCNotification { return c.notifications }

func (c *client) GetClientInfo() mcp.Implementation { return mcp.Implementation{Name: c.state.Client} }

func (c *client) SetClientInfo(info mcp.Implementation) {
	c.state.Client = text.Head(info.Name, maxClientName)
}

func (c *client) GetClientCapabilities() mcp.ClientCapabilities {
	return mcp.ClientCapabilities{Elicitation: c.state.Elicitation}
}

func (c *client) SetClientCapabilities(capabilities mcp.ClientCapabilities) {
	c.state.Elicitation = capabilities.Elicitation
}

// A localSession is the part of a session on this replica. Its client is the registered one, and so gets
// the notifications that belong to no call.
type localSession struct {
	mcp    *server.MCPServer
	client *client

	syncing    sync.Mutex
	version    int64
	subscribed []string

	mu      sync.Mutex
	changed chan struct{}
}

func newLocalSession(mcpServer *server.MCPServer, id string) *localSession {
	return &localSession{mcp: mcpServer, client: newClient(id, &state{}), changed: make(chan struct{})}
}

// changes returns a channel that is closed when this replica next changes the session's record. Changes by other
// replicas are found by polling.
func (r *localSession) changes() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.changed
}

func (r *localSession) wake() {
	r.mu.Lock()
	defer r.mu.Unlock()
	close(r.changed)
	r.changed = make(chan struct{})
}

// syncSubscriptions makes this replica's subscriptions those of the record.
func (r *localSession) syncSubscriptions(ctx context.Context, current *state) {
	r.syncing.Lock()
	defer r.syncing.Unlock()
	if current.Version <= r.version {
		return
	}
	r.replay(ctx, mcp.MethodResourcesUnsubscribe, r.subscribed, current.Subscriptions)
	r.replay(ctx, mcp.MethodResourcesSubscribe, current.Subscriptions, r.subscribed)
	r.version, r.subscribed = current.Version, current.Subscriptions
}

func (r *localSession) replay(ctx context.Context, method mcp.MCPMethod, uris, except []string) {
	for _, uri := range uris {
		if !slices.Contains(except, uri) {
			encoded, _ := json.Marshal(request(newRequestID(), method, mcp.SubscribeParams{URI: uri})) // plain data
			r.mcp.HandleMessage(r.mcp.WithContext(ctx, r.client), encoded)
		}
	}
}
