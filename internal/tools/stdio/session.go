package stdio

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
)

const (
	queuedNotifications = 256

	// rootsTimeout keeps a client that declares roots, and never lists them, from holding up its calls for good.
	rootsTimeout = 10 * time.Second
)

// A session is the one client, as mcp-go sees it.
type session struct {
	id            string
	initialized   atomic.Bool
	notifications chan mcp.JSONRPCNotification
	messages      chan outgoing

	mu           sync.Mutex
	info         mcp.Implementation
	capabilities mcp.ClientCapabilities
	lastRequest  int64
	waiting      map[string]chan<- envelope
}

type outgoing struct {
	line    []byte
	written chan struct{}
}

func newSession() *session {
	return &session{
		id: rand.Text(), notifications: make(chan mcp.JSONRPCNotification, queuedNotifications),
		messages: make(chan outgoing), waiting: map[string]chan<- envelope{},
	}
}

func (s *session) SessionID() string { return s.id }
func (s *session) Initialize()       { s.initialized.Store(true) }
func (s *session) Initialized() bool { return s.initialized.Load() }

func (s *session) NotificationChannel() chan<- mcp.JSONRPCNotification { return s.notifications }

func (s *session) GetClientInfo() mcp.Implementation {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.info
}

func (s *session) SetClientInfo(info mcp.Implementation) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.info = info
}

func (s *session) GetClientCapabilities() mcp.ClientCapabilities {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.capabilities
}

func (s *session) SetClientCapabilities(capabilities mcp.ClientCapabilities) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.capabilities = capabilities
}

// write is the only user of out. It calls failed if the client has stopped listening.
func (s *session) write(ctx context.Context, out io.Writer, failed func()) {
	write := func(line []byte) {
		if _, err := out.Write(line); err != nil {
			failed()
		}
	}
	for {
		select {
		case notification := <-s.notifications:
			write(encode(notification))
		case next := <-s.messages:
			for range len(s.notifications) {
				write(encode(<-s.notifications))
			}
			write(next.line)
			close(next.written)
		case <-ctx.Done():
			return
		}
	}
}

// encode gives an error in place of a result that JSON cannot hold, such as an absurd time from a sandbox.
func encode(message mcp.JSONRPCMessage) []byte {
	line, err := json.Marshal(message)
	if response, ok := message.(mcp.JSONRPCResponse); ok && err != nil {
		return encode(mcp.NewJSONRPCError(response.ID, mcp.INTERNAL_ERROR, "The result cannot be encoded: "+err.Error(), nil))
	} else if err != nil {
		return nil
	}
	return append(line, '\n')
}

// send returns when the message is written or ctx has ended.
func (s *session) send(ctx context.Context, message mcp.JSONRPCMessage) {
	next := outgoing{encode(message), make(chan struct{})}
	select {
	case s.messages <- next:
	case <-ctx.Done():
	}
	select {
	case <-next.written:
	case <-ctx.Done():
	}
}

// RequestElicitation treats an error from the client as a dismissal, so that the call's result can still tell how
// to approve it.
func (s *session) RequestElicitation(ctx context.Context, request mcp.ElicitationRequest) (*mcp.ElicitationResult, error) {
	raw, err := s.request(ctx, mcp.MethodElicitationCreate, request.Params)
	result := &mcp.ElicitationResult{}
	if json.Unmarshal(raw, result) != nil {
		result.Action = mcp.ElicitationResponseActionCancel
	}
	return result, err
}

// ListRoots treats an error from the client, or its silence, as an empty list.
func (s *session) ListRoots(ctx context.Context, _ mcp.ListRootsRequest) (*mcp.ListRootsResult, error) {
	limited, cancel := context.WithTimeout(ctx, rootsTimeout)
	defer cancel()
	raw, _ := s.request(limited, mcp.MethodListRoots, nil) // It fails only when limited ends.
	result := &mcp.ListRootsResult{}
	if json.Unmarshal(raw, result) != nil {
		result.Roots = nil
	}
	return result, ctx.Err()
}

// request asks the client, and returns its result, which is nil if it answered with an error.
func (s *session) request(ctx context.Context, method mcp.MCPMethod, params any) (json.RawMessage, error) {
	answer := make(chan envelope, 1)
	s.mu.Lock()
	s.lastRequest++
	id := mcp.NewRequestId(s.lastRequest)
	s.waiting[id.String()] = answer
	s.mu.Unlock()

	s.send(ctx, mcp.JSONRPCRequest{JSONRPC: mcp.JSONRPC_VERSION, ID: id, Params: params, Request: mcp.Request{Method: string(method)}})
	select {
	case message := <-answer:
		return message.Result, nil
	case <-ctx.Done():
		s.take(id.String())
		s.withdraw(id)
		return nil, ctx.Err()
	}
}

// withdraw lets the client close a prompt whose call is gone.
func (s *session) withdraw(id mcp.RequestId) {
	notification := mcp.JSONRPCNotification{JSONRPC: mcp.JSONRPC_VERSION}
	notification.Method = string(mcp.MethodNotificationCancelled)
	notification.Params.AdditionalFields = map[string]any{"requestId": id}
	select {
	case s.notifications <- notification:
	default:
	}
}

func (s *session) answered(message envelope) {
	if answer := s.take(idKey(message.ID)); answer != nil {
		answer <- message
	}
}

func (s *session) take(key string) chan<- envelope {
	s.mu.Lock()
	defer s.mu.Unlock()
	answer := s.waiting[key]
	delete(s.waiting, key)
	return answer
}
