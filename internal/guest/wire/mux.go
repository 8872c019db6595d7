package wire

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"

	"sandbox-mcp/internal/support/errs"
)

// A Mux holds the guest's handlers. The zero value is ready. Add every handler before the first Serve.
type Mux struct {
	handlers map[string]handler
	served   atomic.Uint64

	// OnCall, if set, is told of each call as it starts.
	OnCall func(method string)
}

// A handler may return frames, which leave in one write with the end of the call.
type handler func(context.Context, *Stream) ([]byte, error)

func (m *Mux) add(method string, h handler) {
	if m.handlers == nil {
		m.handlers = map[string]handler{}
	}
	m.handlers[method] = h
}

// Serve answers the host at the other end of conn until the connection or ctx ends. It closes conn,
// and waits for its handlers, whose contexts derive from ctx. Only a failed handshake is an error.
func (m *Mux) Serve(ctx context.Context, conn io.ReadWriteCloser) error {
	ctx = context.WithValue(ctx, connectionKey{}, m.served.Add(1))
	link := newLink(conn)
	if err := handshake(ctx, link); err != nil {
		return err
	}
	config := muxConfig()
	config.EnableKeepAlive = false // A host that is suspended has not gone.
	config.ConnectionWriteTimeout = time.Hour
	session, err := yamux.Server(link, config)
	if err != nil {
		return errors.Join(err, link.Close())
	}
	c := &connection{mux: m, calls: map[uint32]func(){}}
	ctx, cancel := context.WithCancel(ctx)
	var handlers sync.WaitGroup
	c.accept(ctx, session, &handlers)
	cancel()
	link.flush()
	_ = session.Close()
	handlers.Wait()
	return nil
}

type connectionKey struct{}

// ConnectionOf returns the number of a handler's connection. An older one has a lower number.
func ConnectionOf(ctx context.Context) uint64 {
	number, _ := ctx.Value(connectionKey{}).(uint64)
	return number
}

// A connection tracks the calls of one host.
type connection struct {
	mux   *Mux
	mu    sync.Mutex
	calls map[uint32]func()
}

func (c *connection) accept(ctx context.Context, session *yamux.Session, handlers *sync.WaitGroup) {
	for {
		raw, err := session.AcceptStreamWithContext(ctx)
		if err != nil {
			return
		}
		handlers.Go(c.admit(ctx, raw))
	}
}

// admit records a call before the next stream is accepted, which may be its cancellation.
func (c *connection) admit(ctx context.Context, raw *yamux.Stream) (run func()) {
	ctx, cancel := context.WithCancel(ctx)
	stream := &Stream{raw: raw, sendLimit: MaxResponse, recvLimit: MaxRequest}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.calls[raw.StreamID()] = func() {
		cancel()
		stream.abort(context.Canceled)
	}
	return func() {
		frames, err := c.dispatch(ctx, stream)
		cancel()
		_ = stream.write(appendFrame(frames, frameEnd, encodeEnd(err)))
		stream.helpers.Wait()
		// Discard what the host still sends, since it may be blocked in sending. This also lets the host close first:
		// yamux resets a stream that stays half closed, and what is unread is then lost.
		_, _ = io.Copy(io.Discard, raw)
		_ = raw.Close()
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.calls, raw.StreamID())
	}
}

func (c *connection) dispatch(ctx context.Context, stream *Stream) (frames []byte, err error) {
	name, err := stream.recvFrame(frameMethod)
	if err != nil {
		return nil, err
	}
	method := string(name)
	if method == string(cancelCall) {
		return nil, c.cancel(stream)
	}
	handler, ok := c.mux.handlers[method]
	if !ok {
		return nil, errs.Unavailable.Errorf("the sandbox's guest has no method %q; run `sandbox-mcp stop`, and the next call starts this version", method)
	}
	if c.mux.OnCall != nil {
		c.mux.OnCall(method)
	}
	// A guest that crashes takes every process of the sandbox with it.
	defer func() {
		if cause := recover(); cause != nil {
			frames, err = nil, errs.Internal.Errorf("the guest failed in %s: %v", method, cause)
		}
	}()
	return handler(ctx, stream)
}

func (c *connection) cancel(stream *Stream) error {
	var id uint32
	if err := stream.recvOne(&id); err != nil {
		return err
	}
	c.mu.Lock()
	cancel := c.calls[id]
	c.mu.Unlock()
	if cancel != nil {
		cancel()
	}
	return nil
}
