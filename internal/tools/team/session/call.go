package session

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/tools/keepalive"
)

const (
	// callPoll is how soon a call hears of an answer or a cancellation that went to another replica.
	callPoll = 250 * time.Millisecond
	// streamPoll is the same for a listening stream, which most clients keep open all day.
	streamPoll = 2 * time.Second
	// pollTimeout keeps a database that hangs from holding up a call's result.
	pollTimeout = 5 * time.Second
)

func newRequestID() mcp.RequestId { return mcp.NewRequestId(rand.Text()) }

func request(id mcp.RequestId, method mcp.MCPMethod, params any) mcp.JSONRPCRequest {
	return mcp.JSONRPCRequest{JSONRPC: mcp.JSONRPC_VERSION, ID: id, Params: params, Request: mcp.Request{Method: string(method)}}
}

func (stored ref) poll(ctx context.Context) (*state, error) {
	ctx, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	return stored.get(ctx)
}

// A call is a running request.
type call struct {
	*client
	stored   ref
	local    *localSession
	draining context.Context
	dropped  <-chan struct{} // is closed when the request's connection has gone
	requests chan mcp.JSONRPCRequest
}

func (s *Server) call(ctx context.Context, w http.ResponseWriter, dropped <-chan struct{}, stored ref, local *localSession, current *state, message envelope, body []byte) error {
	if wanted := message.Method == mcp.MethodResourcesSubscribe; wanted || message.Method == mcp.MethodResourcesUnsubscribe {
		if uri := paramsOf(body).URI; uri != "" {
			changed, err := stored.subscribe(ctx, uri, wanted)
			if err != nil {
				return err
			}
			local.syncSubscriptions(ctx, changed)
			(&stream{w: w}).finish(emptyResult{mcp.JSONRPC_VERSION, message.ID, struct{}{}})
			return nil
		}
	}
	w, finish := keepalive.Wrap(w, keepalive.Usual)
	defer finish()
	out := &stream{w: w}
	c := &call{
		client: newClient(stored.id, current), stored: stored, local: local,
		draining: s.draining, dropped: dropped, requests: make(chan mcp.JSONRPCRequest),
	}
	ctx, cancel := context.WithCancel(ctx)
	done, forwarded := make(chan struct{}), make(chan bool, 1)
	go func() { forwarded <- c.forward(ctx, out, idKey(message.ID), done, cancel) }()
	var response mcp.JSONRPCMessage
	// Deferred, so that a panic leaves nothing writing to the response.
	defer func() {
		close(done)
		cancel()
		if <-forwarded {
			response = nil
		}
		for range len(c.notifications) {
			out.send(<-c.notifications)
		}
		out.finish(response)
	}()
	response = s.mcp.HandleMessage(s.mcp.WithContext(ctx, c), body)
	return nil
}

type emptyResult struct {
	JSONRPC string          `json:"jsonrpc"`
	ID      json.RawMessage `json:"id"`
	Result  struct{}        `json:"result"`
}

// forward writes the call's notifications and questions to the stream until the call is done. It reports whether
// the client cancelled the call.
func (c *call) forward(ctx context.Context, out *stream, id string, done <-chan struct{}, cancel func()) bool {
	polls := time.NewTicker(callPoll)
	defer polls.Stop()
	for changes := c.local.changes(); ; {
		select {
		case <-done:
			return false
		case notification := <-c.notifications:
			out.send(notification)
			continue
		case question := <-c.requests:
			out.send(question)
			continue
		case <-changes:
		case <-polls.C:
		}
		changes = c.local.changes()
		current, err := c.stored.poll(ctx)
		ours := func(x cancellation) bool { return x.Request == id && x.Version > c.state.Version }
		if errors.Is(err, errUnknown) || err == nil && slices.ContainsFunc(current.Cancelled, ours) {
			cancel()
			return true
		}
	}
}

// RequestElicitation treats anything but an answer as a dismissal, so that the call's result can still tell how to
// approve it.
func (c *call) RequestElicitation(ctx context.Context, asked mcp.ElicitationRequest) (*mcp.ElicitationResult, error) {
	id := newRequestID()
	if _, err := c.stored.change(ctx, func(s *state) { s.Questions = push(s.Questions, question{ID: id.String()}) }); err != nil {
		return nil, err
	}
	defer c.closeQuestion(ctx, id)
	select {
	case c.requests <- request(id, mcp.MethodElicitationCreate, asked.Params):
	case <-ctx.Done():
	}
	answer, result := c.await(ctx, id), &mcp.ElicitationResult{}
	if answer == nil {
		c.withdraw(id)
	}
	if json.Unmarshal(answer, result) != nil || result.Action == "" {
		result.Action = mcp.ElicitationResponseActionCancel
	}
	return result, ctx.Err()
}

// await returns the answer, or nil if none can come.
func (c *call) await(ctx context.Context, id mcp.RequestId) json.RawMessage {
	for {
		changes := c.local.changes()
		if current, err := c.stored.poll(ctx); err == nil {
			i := slices.IndexFunc(current.Questions, func(q question) bool { return q.ID == id.String() })
			if i < 0 {
				return nil
			} else if answer := current.Questions[i].Answer; answer != nil {
				return answer
			}
		}
		select {
		case <-changes:
		case <-time.After(callPoll):
		case <-c.draining.Done():
			return nil
		case <-c.dropped: // The question may not have arrived.
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}

// withdraw lets the client close a prompt that nobody waits for.
func (c *call) withdraw(id mcp.RequestId) {
	notification := mcp.JSONRPCNotification{JSONRPC: mcp.JSONRPC_VERSION}
	notification.Method = string(mcp.MethodNotificationCancelled)
	notification.Params.AdditionalFields = map[string]any{"requestId": id}
	select {
	case c.notifications <- notification:
	default:
	}
}

func (c *call) closeQuestion(ctx context.Context, id mcp.RequestId) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), pollTimeout)
	defer cancel()
	// If this fails, newer questions push the old one out in time.
	_, _ = c.stored.change(ctx, func(s *state) {
		s.Questions = slices.DeleteFunc(s.Questions, func(q question) bool { return q.ID == id.String() })
	})
}

// listen is the stream for notifications that belong to no call.
func (s *Server) listen(ctx context.Context, w http.ResponseWriter, dropped <-chan struct{}, stored ref, local *localSession) {
	w, finish := keepalive.Wrap(w, keepalive.Usual)
	defer finish()
	out := &stream{w: w}
	out.ping()
	polls := time.NewTicker(streamPoll)
	defer polls.Stop()
	for changes := local.changes(); ; {
		select {
		case <-ctx.Done():
			return
		case <-dropped:
			return
		case <-s.draining.Done():
			return
		case notification := <-local.client.notifications:
			out.send(notification)
			continue
		case <-changes:
		case <-polls.C:
		}
		changes = local.changes()
		if current, err := stored.getAndTouch(ctx); err == nil {
			local.syncSubscriptions(ctx, current)
		} else if errors.Is(err, errUnknown) {
			return
		}
	}
}

const jsonType = "application/json"

// A stream is a response: plain JSON if it has one message, and otherwise server-sent events. It drops
// write errors, since they only mean that the connection has gone.
type stream struct {
	w    http.ResponseWriter
	open bool
}

func (s *stream) write(event string) {
	if !s.open {
		s.open = true
		s.w.Header().Set("Content-Type", "text/event-stream")
	}
	_, _ = io.WriteString(s.w, event)
	_ = http.NewResponseController(s.w).Flush()
}

func (s *stream) ping() { s.write(":\n\n") }

func (s *stream) send(message any) {
	if encoded, err := json.Marshal(message); err == nil {
		s.write("event: message\ndata: " + string(encoded) + "\n\n")
	}
}

// finish sends the last message. A cancelled call has none.
func (s *stream) finish(response any) {
	switch {
	case response == nil:
		s.ping()
	case s.open:
		s.send(response)
	default:
		s.w.Header().Set("Content-Type", jsonType)
		_ = json.NewEncoder(s.w).Encode(response)
	}
}
