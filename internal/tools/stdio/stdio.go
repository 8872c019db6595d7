// Package stdio serves an mcp-go server over a pair of streams, with one message or batch on each line.
//
// It replaces mcp-go's own transport, which reads lines of any length, lets slow calls use up a fixed set of
// workers, and can run only once in a process. Here a line's length is limited, a line that is too long or
// malformed fails only its own request, no call waits for another, a call's notifications come before its result,
// and a cancelled call gets no result.
package stdio

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/tools/reply"
)

const (
	// MaxCalls is how many requests may be running at once.
	MaxCalls = 1024

	// drainTimeout lets quick requests finish after the input ends, as when a script pipes a few in.
	drainTimeout = time.Second
)

var errCancelled = errors.New("the client cancelled the call")

// An envelope is what the transport needs to know of a message.
type envelope struct {
	ID     json.RawMessage `json:"id"`
	Method string          `json:"method"`
	Result json.RawMessage `json:"result"`
	Error  json.RawMessage `json:"error"`
}

type transport struct {
	server  *server.MCPServer
	session *session
	limit   int
	workers sync.WaitGroup
	batches bool // the revision has them; only the goroutine that reads lines uses this

	mu    sync.Mutex
	calls map[string]context.CancelCauseFunc
}

// Serve answers messages of up to limit bytes until in or ctx ends, or out fails. Only a failure to
// read is an error. It waits for its calls, but not for a Read of in that is blocked.
func Serve(ctx context.Context, mcpServer *server.MCPServer, limit int, in io.Reader, out io.Writer) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	t := &transport{server: mcpServer, session: newSession(), limit: limit, calls: map[string]context.CancelCauseFunc{}}
	if err := mcpServer.RegisterSession(ctx, t.session); err != nil {
		return fmt.Errorf("register the session: %w", err)
	}
	defer mcpServer.UnregisterSession(ctx, t.session.SessionID())
	go t.session.write(ctx, out, cancel)

	err := t.receive(mcpServer.WithContext(ctx, t.session), readLines(ctx, in, limit))
	drain := time.AfterFunc(drainTimeout, cancel)
	defer drain.Stop()
	t.workers.Wait()
	return err
}

func (t *transport) receive(ctx context.Context, lines <-chan line) error {
	answer := func(response mcp.JSONRPCMessage) {
		if response != nil {
			t.session.send(ctx, response)
		}
	}
	for {
		select {
		case <-ctx.Done():
			return nil
		case next := <-lines:
			switch data := bytes.TrimSpace(next.data); {
			case errors.Is(next.err, io.EOF):
				return nil
			case next.err != nil:
				return fmt.Errorf("read a request: %w", next.err)
			case next.tooLong:
				answer(refusal(next.envelope(), errs.LimitExceeded.Errorf(
					"the request is over the limit of %s; send large content in several calls", text.Size(int64(t.limit)))))
			case t.batches && bytes.HasPrefix(data, []byte("[")):
				t.dispatchBatch(ctx, data)
			case len(data) > 0:
				t.dispatch(ctx, data, answer)
			}
		}
	}
}

// dispatch calls answer exactly once, now or later. It passes nil if the message gets no response.
func (t *transport) dispatch(ctx context.Context, data []byte, answer func(mcp.JSONRPCMessage)) {
	var message envelope
	switch err := json.Unmarshal(data, &message); {
	case err != nil && json.Valid(data):
		answer(protocolError(message.ID, mcp.INVALID_REQUEST, "A message must be one JSON-RPC object"))
	case err != nil:
		answer(protocolError(nil, mcp.PARSE_ERROR, "The line is not JSON"))
	case message.Method == "" && (message.Result != nil || message.Error != nil):
		t.session.answered(message)
		answer(nil)
	case message.Method == string(mcp.MethodNotificationCancelled):
		t.cancel(data)
		answer(nil)
	case message.ID == nil || message.Method == string(mcp.MethodInitialize):
		response := t.respond(ctx, message, data) // in order, since what follows depends on it
		if success, ok := response.(mcp.JSONRPCResponse); ok {
			hello, _ := success.Result.(mcp.InitializeResult)
			t.batches = hello.ProtocolVersion == batchRevision
		}
		answer(response)
	default:
		t.begin(ctx, message, data, answer)
	}
}

// begin registers a call before the next line is read, so that no cancellation can overtake it.
func (t *transport) begin(ctx context.Context, message envelope, data []byte, answer func(mcp.JSONRPCMessage)) {
	key := idKey(message.ID)
	t.mu.Lock()
	_, taken := t.calls[key]
	full := len(t.calls) >= MaxCalls
	call, cancel := context.WithCancelCause(ctx)
	if !taken && !full {
		t.calls[key] = cancel
	}
	t.mu.Unlock()
	switch {
	case taken:
		cancel(nil)
		answer(protocolError(nil, mcp.INVALID_REQUEST, "The request's id is in use"))
	case full:
		cancel(nil)
		answer(refusal(message, errs.LimitExceeded.Errorf("%d calls are at work, which is the limit; wait for some to end", MaxCalls)))
	default:
		t.workers.Go(func() {
			response := t.respond(call, message, data)
			t.mu.Lock()
			delete(t.calls, key)
			t.mu.Unlock()
			cancel(nil)
			if errors.Is(context.Cause(call), errCancelled) {
				response = nil
			}
			answer(response)
		})
	}
}

func (t *transport) respond(ctx context.Context, message envelope, data []byte) (response mcp.JSONRPCMessage) {
	defer func() {
		if recover() != nil {
			response = protocolError(message.ID, mcp.INTERNAL_ERROR, "The request met a bug in the server")
		}
	}()
	return t.server.HandleMessage(ctx, data)
}

func (t *transport) cancel(data []byte) {
	var notification struct {
		Params struct {
			RequestID json.RawMessage `json:"requestId"`
		} `json:"params"`
	}
	if json.Unmarshal(data, &notification) != nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if cancel := t.calls[idKey(notification.Params.RequestID)]; cancel != nil {
		cancel(errCancelled)
	}
}

// refusal answers a tool call with a failure that the model can read, and anything else with an error.
func refusal(message envelope, err error) mcp.JSONRPCMessage {
	if message.ID == nil || message.Method != string(mcp.MethodToolsCall) {
		return protocolError(message.ID, mcp.INVALID_REQUEST, fmt.Sprintf("%s: %v", errs.ClassOf(err), err))
	}
	failure := reply.Failure(err)
	failure.ResultType = mcp.ResultTypeComplete
	return mcp.NewJSONRPCResultResponse(requestID(message.ID), failure)
}

func protocolError(id json.RawMessage, code int, message string) mcp.JSONRPCError {
	return mcp.NewJSONRPCError(requestID(id), code, message, nil)
}

// requestID gives the null id for one that cannot be read.
func requestID(raw json.RawMessage) mcp.RequestId {
	var id mcp.RequestId
	if json.Unmarshal(raw, &id) != nil {
		return mcp.RequestId{}
	}
	return id
}

func idKey(raw json.RawMessage) string { return requestID(raw).String() }
