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
	// maxSpareConnections bounds those on which no user's request is at work. Users' requests have
	// limits of their own.
	maxSpareConnections = 4096

	// A client must take writeChunk bytes in each writeTimeout.
	writeTimeout = 30 * time.Second
	writeChunk   = 64 << 10
)

// A purpose says what a listener is for. The zero value is the main one.
type purpose struct {
	metrics bool
	preview string // its id
}

// connections makes room for a new connection by closing the oldest spare one, so that silent or slow
// strangers cannot keep users out.
type connections struct {
	limit        int
	writeTimeout time.Duration

	mu    sync.Mutex
	spare list.List
	open  int
}

func newConnections(limit int, writeTimeout time.Duration) *connections {
	return &connections{limit: limit, writeTimeout: writeTimeout}
}

func (all *connections) count() int {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.open
}

func (all *connections) guard(listener net.Listener, use purpose) net.Listener {
	return &guarded{listener, all, use}
}

type guarded struct {
	net.Listener
	all *connections
	use purpose
}

func (l *guarded) Accept() (net.Conn, error) {
	accepted, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &connection{Conn: accepted, all: l.all, use: l.use}
	var oldest *connection
	l.all.mu.Lock()
	l.all.open++
	if c.place = l.all.spare.PushBack(c); l.all.spare.Len() > l.all.limit {
		oldest, _ = l.all.spare.Front().Value.(*connection)
	}
	l.all.mu.Unlock()
	if oldest != nil {
		_ = oldest.Close()
	}
	return c, nil
}

type connection struct {
	net.Conn
	all *connections
	use purpose

	// These are guarded by all.mu.
	place  *list.Element
	closed bool
}

// claim keeps the connection from being closed to make room, until release.
func (c *connection) claim() (release func()) {
	c.all.mu.Lock()
	defer c.all.mu.Unlock()
	c.all.spare.Remove(c.place)
	return func() {
		c.all.mu.Lock()
		defer c.all.mu.Unlock()
		if !c.closed {
			c.place = c.all.spare.PushBack(c)
		}
	}
}

func (c *connection) Close() error {
	c.all.mu.Lock()
	if !c.closed {
		c.closed = true
		c.all.open--
		c.all.spare.Remove(c.place)
	}
	c.all.mu.Unlock()
	return c.Conn.Close()
}

// Write bounds each stall and not the whole, since a stream may last for days.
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

type connectionKey struct{}

func withConnection(ctx context.Context, c net.Conn) context.Context {
	if secure, ok := c.(*tls.Conn); ok {
		c = secure.NetConn()
	}
	return context.WithValue(ctx, connectionKey{}, c)
}

func connectionOf(ctx context.Context) *connection {
	c, _ := ctx.Value(connectionKey{}).(*connection)
	return c
}
