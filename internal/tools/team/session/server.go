// Package session is streamable HTTP for the MCP revisions that begin with initialize.
//
// It stands in for mcp-go's own, whose sessions live in one process. Here a session is a record in the
// shared store, under its tenant: any replica serves any of its requests, and an answer or a
// cancellation reaches the call that waits for it on another. To any other tenant it does not exist.
package session

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/http"
	"sync"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

// Header carries the session's id.
const Header = server.HeaderKeySessionID

// A Server is safe for parallel use.
type Server struct {
	mcp      *server.MCPServer
	draining context.Context

	mu        sync.Mutex
	residents map[key]*resident
}

// NewServer returns a server. When draining ends, its listening streams end and its open questions
// count as dismissed, while calls go on.
func NewServer(draining context.Context, mcpServer *server.MCPServer) *Server {
	return &Server{mcp: mcpServer, draining: draining, residents: map[key]*resident{}}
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
func (s *Server) Serve(w http.ResponseWriter, r *http.Request, records record.Store, tenant string) error {
	if version := r.Header.Get(mcp.HeaderProtocolVersion); version != "" && !mcp.IsValidProtocolVersion(version) {
		return &Refusal{http.StatusBadRequest, "the protocol version is not supported"}
	}
	at := ref{key{tenant, r.Header.Get(Header)}, records}
	if r.Method == http.MethodPost {
		return s.post(w, r, at)
	}
	here, _, err := s.join(r.Context(), at)
	switch {
	case err != nil:
		return err
	case r.Method == http.MethodGet:
		s.listen(r.Context(), w, at, here)
		return nil
	}
	if err := at.table().Delete(r.Context(), at.tenant, at.id); err != nil {
		return err
	}
	s.Forget(at.tenant, at.id)
	w.WriteHeader(http.StatusOK)
	return nil
}

func (s *Server) post(w http.ResponseWriter, r *http.Request, at ref) error {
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
	// mcp-go would serve it for the revision in its body, beyond a session's limit and a drain's reach.
	if message.Method == mcp.MethodSubscriptionsListen {
		return &Refusal{http.StatusBadRequest, "a session has no subscriptions/listen; use resources/subscribe"}
	}
	ctx := r.Context()
	if message.Method == mcp.MethodInitialize && message.ID != nil {
		return s.initialize(ctx, w, at, body)
	}
	here, current, err := s.join(ctx, at)
	switch {
	case err != nil:
		return err
	case message.Method == "":
		err = at.answer(ctx, message)
	case message.Method == mcp.MethodNotificationCancelled:
		err = at.cancel(ctx, paramsOf(body).RequestID)
	case message.ID != nil:
		return s.call(ctx, w, at, here, current, message, body)
	}
	if err == nil {
		here.wake()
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

func (s *Server) initialize(ctx context.Context, w http.ResponseWriter, at ref, body []byte) error {
	at.id = rand.Text()
	c := newClient(at.id, &state{})
	response := s.mcp.HandleMessage(s.mcp.WithContext(ctx, c), body)
	if _, accepted := response.(mcp.JSONRPCResponse); accepted {
		if err := at.create(ctx, c.state); err != nil {
			return err
		}
		w.Header().Set(Header, at.id)
	}
	(&stream{w: w}).finish(response)
	return nil
}

// join returns a session as it stands, with its part on this replica.
func (s *Server) join(ctx context.Context, at ref) (*resident, *state, error) {
	if at.id == "" {
		return nil, nil, &Refusal{http.StatusBadRequest, "the request has no " + Header + "; send initialize first"}
	}
	current, err := at.use(ctx)
	if err != nil {
		return nil, nil, err
	}
	s.mu.Lock()
	here := s.residents[at.key]
	if here == nil {
		here = newResident(s.mcp, at.id)
		if err := s.mcp.RegisterSession(ctx, here.client); err != nil && !errors.Is(err, server.ErrSessionExists) {
			s.mu.Unlock()
			return nil, nil, err
		}
		s.residents[at.key] = here
	}
	s.mu.Unlock()
	here.follow(ctx, current)
	return here, current, nil
}

// Forget releases what this replica holds for a session, which itself goes on.
func (s *Server) Forget(tenant, id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if here := s.residents[key{tenant, id}]; here != nil {
		delete(s.residents, key{tenant, id})
		s.mcp.UnregisterSession(context.Background(), id)
		here.wake()
	}
}
