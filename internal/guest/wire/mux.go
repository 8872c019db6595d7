package wire

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"

	"sandbox-mcp/internal/guest/wire/durable"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

// A Mux holds the guest's handlers. The zero value is ready. Add every handler before the first Serve.
type Mux struct {
	handlers map[string]handler
	served   atomic.Uint64
	links    durable.Listener

	// MaxWindow, if not zero, bounds the bytes that a remote host may send ahead on one stream.
	MaxWindow int64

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

func (m *Mux) find(method string) (handler, error) {
	if h, ok := m.handlers[method]; ok {
		return h, nil
	}
	return nil, errs.Unavailable.Errorf("the sandbox's guest has no method %q; run `sandbox-mcp stop`, and the next call starts this version", method)
}

// Serve answers the host at the other end of conn until the connection or ctx ends. It closes conn,
// and waits for its handlers, whose contexts derive from ctx. Only a failed handshake is an error.
//
// The session of a remote host outlives its connections. The Serve that got the first of them lasts as long as it does.
func (m *Mux) Serve(ctx context.Context, conn io.ReadWriteCloser) error {
	ctx = context.WithValue(ctx, connectionKey{}, m.served.Add(1))
	buffered := bufferedConn{bufio.NewReader(conn), conn}
	if err := handshake(ctx, buffered); err != nil {
		return err
	}
	// A session ends with ctx in its own way, which lets its last answers leave.
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	first, err := buffered.Peek(1)
	if err != nil || !durable.IsHello(first[0]) {
		stop()
		m.serveCalls(ctx, buffered, streamWindow)
		return nil //nolint:nilerr // The host has left without a call.
	}
	defer stop()
	m.links.Serve(buffered, func(remote *durable.Link) {
		stop()
		m.serveRemote(ctx, remote)
	})
	return nil
}

type bufferedConn struct {
	*bufio.Reader
	io.WriteCloser
}

// serveCalls is [Mux.Serve] after the handshake.
func (m *Mux) serveCalls(ctx context.Context, conn io.ReadWriteCloser, window uint32) {
	link := newLink(conn, window)
	config := muxConfig(window)
	config.EnableKeepAlive = false           // A host that is suspended has not gone.
	session, _ := yamux.Server(link, config) // It fails only for a configuration that is not valid.
	c := &connection{mux: m, link: link, calls: map[uint32]func(){}}
	ctx, cancel := context.WithCancel(ctx)
	var handlers sync.WaitGroup
	c.accept(ctx, session, &handlers)
	cancel()
	leaving, giveUp := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
	defer giveUp()
	link.flush(leaving)
	_ = session.Close()
	handlers.Wait()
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
	link  *link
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
	stream := &Stream{raw: raw, flush: c.link.flush, sendLimit: MaxResponse, recvLimit: MaxRequest}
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
	handler, err := c.mux.find(method)
	if err != nil {
		return nil, err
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

const (
	// maxQueued is far above what flow control lets an honest peer leave unread.
	maxQueued = 64 << 20
	// In an outage, every stream of a remote session may fill its window.
	maxRemoteQueued = maxQueued + MaxAccepted*remoteWindow
	maxIdleQueue    = 1 << 20
	keepQueueFor    = time.Second
	flushTimeout    = time.Second
)

// A link is a connection whose Write never blocks. yamux cannot cancel a write, so a peer that stops
// reading would otherwise hold calls past their contexts. Queueing also joins small writes into one.
type link struct {
	*bufio.Reader
	conn   io.ReadWriteCloser
	limit  int // of the queue
	wake   chan struct{}
	closed chan struct{}
	close  func() error

	drained atomic.Bool // the peer ended the connection, and all that it sent was read

	mu      sync.Mutex
	queue   []byte
	waiters []chan struct{} // closed once the queue, as it is now, has been written
	failed  bool
}

func newLink(conn io.ReadWriteCloser, window uint32) *link {
	l := &link{conn: conn, wake: make(chan struct{}, 1), closed: make(chan struct{})}
	l.Reader = bufio.NewReader(incoming{l})
	l.limit = maxQueued
	if window > streamWindow {
		l.limit = maxRemoteQueued
	}
	l.close = sync.OnceValue(func() error {
		close(l.closed)
		return conn.Close()
	})
	go l.send()
	return l
}

// incoming reads a link's connection.
type incoming struct{ link *link }

func (in incoming) Read(p []byte) (int, error) {
	n, err := in.link.conn.Read(p)
	if err != nil && !poll.Closed(in.link.closed) {
		in.link.drained.Store(true)
	}
	return n, err
}

func (l *link) Close() error { return l.close() }

func (l *link) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.queue)+len(p) > l.limit {
		return 0, errors.New("the peer has stopped reading")
	}
	if !l.failed {
		l.queue = append(l.queue, p...)
		l.signal()
	}
	return len(p), nil
}

func (l *link) signal() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// flush waits for what was written to leave, and reports whether it did.
func (l *link) flush(ctx context.Context) bool {
	sent := make(chan struct{})
	l.mu.Lock()
	l.waiters = append(l.waiters, sent)
	l.mu.Unlock()
	l.signal()
	select {
	case <-sent:
		l.mu.Lock()
		defer l.mu.Unlock()
		return !l.failed
	case <-l.closed:
	case <-ctx.Done():
	}
	return false
}

// send runs until Close. A failed write does not close the link: the reading side reports the end, after it has
// received what the peer sent last.
func (l *link) send() {
	var batch []byte
	var idle <-chan time.Time // set while a buffer is large, which is worth keeping only during a transfer
	for {
		select {
		case <-l.wake:
		case <-idle:
			l.mu.Lock()
			batch, idle, l.queue = nil, nil, append([]byte(nil), l.queue...)
			l.mu.Unlock()
			continue
		case <-l.closed:
			return
		}
		l.mu.Lock()
		batch, l.queue = l.queue, batch[:0]
		waiters := l.waiters
		l.waiters = nil
		l.mu.Unlock()
		if len(batch) > 0 {
			if _, err := l.conn.Write(batch); err != nil {
				l.mu.Lock()
				l.failed, l.queue = true, nil
				l.mu.Unlock()
			}
		}
		for _, sent := range waiters {
			close(sent)
		}
		if len(batch) > maxIdleQueue || idle == nil && cap(batch) > maxIdleQueue {
			idle = time.After(keepQueueFor)
		}
	}
}

// From yamux's specification.
const (
	muxHeaderSize = 12
	muxTypeData   = 0
	muxFlagSYN    = 1
)

// A guardedLink shields yamux from a hostile guest. It ends the connection when the guest opens a stream
// or sends a ping, since each would cost memory or a goroutine without limit. And it hands over only whole
// frames, since yamux locks a stream while it waits for the rest of one.
type guardedLink struct {
	*link
	window uint32
	frame  []byte
	unread []byte
	cause  atomic.Pointer[error] // of the end, if the provider knew one
}

func (g *guardedLink) Read(p []byte) (int, error) {
	if len(g.unread) == 0 {
		if err := g.readFrame(); err != nil {
			if errors.Is(err, errs.Unavailable) {
				g.cause.Store(&err)
			}
			_ = g.Close() // Yamux would wait for this next, with every call spinning: see [Session.Close].
			return 0, err
		}
	}
	n := copy(p, g.unread)
	g.unread = g.unread[n:]
	return n, nil
}

func (g *guardedLink) readFrame() error {
	header, err := g.Peek(muxHeaderSize)
	if err != nil {
		return err
	}
	var length uint32
	if header[1] == muxTypeData {
		length = binary.BigEndian.Uint32(header[8:])
	}
	if binary.BigEndian.Uint16(header[2:])&muxFlagSYN != 0 || length > g.window {
		return errors.New("the guest sent a frame that it may not")
	}
	size := muxHeaderSize + int(length)
	g.frame = slices.Grow(g.frame[:0], size)[:size]
	if _, err := io.ReadFull(g.link, g.frame); err != nil {
		return err
	}
	g.unread = g.frame
	return nil
}
