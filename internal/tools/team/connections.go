package team

import (
	"container/list"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"sync"
	"time"
)

const (
	// maxIdleConnections limits the connections that carry no authenticated request. Those that do are limited for
	// each user.
	maxIdleConnections = 4096

	// A client must take writeChunk bytes in each writeTimeout.
	writeTimeout = 30 * time.Second
	writeChunk   = 64 << 10
)

// A listenerRole says what a listener is for. The zero value is the main one.
type listenerRole struct {
	metrics bool
	preview string // its id
}

// connections tracks the open connections. It makes room for a new one by closing the oldest idle one, so that
// silent or slow clients without a token cannot keep users out.
type connections struct {
	limit        int
	writeTimeout time.Duration

	mu   sync.Mutex
	idle list.List
	open int
}

func newConnections(limit int, writeTimeout time.Duration) *connections {
	return &connections{limit: limit, writeTimeout: writeTimeout}
}

func (all *connections) count() int {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.open
}

func (all *connections) track(listener net.Listener, role listenerRole) net.Listener {
	return &trackedListener{listener, all, role}
}

type trackedListener struct {
	net.Listener
	all  *connections
	role listenerRole
}

func (l *trackedListener) Accept() (net.Conn, error) {
	accepted, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &connection{Conn: accepted, all: l.all, role: l.role}
	var oldest *connection
	l.all.mu.Lock()
	l.all.open++
	c.place = l.all.idle.PushBack(c)
	if l.all.idle.Len() > l.all.limit {
		oldest, _ = l.all.idle.Front().Value.(*connection)
	}
	l.all.mu.Unlock()
	if oldest != nil {
		_ = oldest.Close()
	}
	return c, nil
}

type connection struct {
	net.Conn
	all  *connections
	role listenerRole

	// These are guarded by all.mu.
	place  *list.Element
	closed bool
}

// markBusy keeps the connection from being closed to make room, until release.
func (c *connection) markBusy() (release func()) {
	c.all.mu.Lock()
	defer c.all.mu.Unlock()
	c.all.idle.Remove(c.place)
	return func() {
		c.all.mu.Lock()
		defer c.all.mu.Unlock()
		if !c.closed {
			c.place = c.all.idle.PushBack(c)
		}
	}
}

func (c *connection) Close() error {
	c.all.mu.Lock()
	if !c.closed {
		c.closed = true
		c.all.open--
		c.all.idle.Remove(c.place)
	}
	c.all.mu.Unlock()
	return c.Conn.Close()
}

// Write limits the time for each chunk and not for the whole, since a stream may last for days.
func (c *connection) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		var n int
		if err = c.SetWriteDeadline(time.Now().Add(c.all.writeTimeout)); err == nil {
			n, err = c.Conn.Write(p[written:min(len(p), written+writeChunk)])
		}
		written += n
	}
	return written, err
}

// CloseWrite lets a refusal reach a client that is still sending.
func (c *connection) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

type (
	connectionKey struct{}
	serverLifeKey struct{}
)

func withConnection(ctx context.Context, c net.Conn) context.Context {
	if secure, ok := c.(*tls.Conn); ok {
		c = secure.NetConn()
	}
	return context.WithValue(context.WithValue(ctx, serverLifeKey{}, ctx), connectionKey{}, c)
}

// outlastConnection returns a request's context as one that ends with the server, and not with the connection.
func outlastConnection(request context.Context) (_ context.Context, release func()) {
	life, _ := request.Value(serverLifeKey{}).(context.Context)
	ctx, cancel := context.WithCancel(context.WithoutCancel(request))
	stop := context.AfterFunc(life, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

func connectionOf(ctx context.Context) *connection {
	c, _ := ctx.Value(connectionKey{}).(*connection)
	return c
}
