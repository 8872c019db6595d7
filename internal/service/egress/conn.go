package egress

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"net"
	"sync"
	"time"
)

// maxConnections is how many connections of one listener are served at once. More wait their turn.
const maxConnections = 256

// A boundedListener limits its open connections, and breaks them all when its context ends.
type boundedListener struct {
	net.Listener
	ctx    context.Context
	cancel func()
	slots  chan struct{}
	open   sync.WaitGroup
}

func bound(ctx context.Context, listener net.Listener) *boundedListener {
	l := &boundedListener{Listener: listener, slots: make(chan struct{}, maxConnections)}
	l.ctx, l.cancel = context.WithCancel(ctx)
	context.AfterFunc(l.ctx, func() { listener.Close() })
	return l
}

func (l *boundedListener) Accept() (net.Conn, error) {
	select {
	case l.slots <- struct{}{}:
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
	conn, err := l.Listener.Accept()
	if err != nil {
		<-l.slots
		return nil, err
	}
	l.open.Add(1)
	stop := context.AfterFunc(l.ctx, func() { abort(conn) })
	return &stream{Conn: conn, reader: conn, released: sync.OnceFunc(func() {
		stop()
		<-l.slots
		l.open.Done()
	})}, nil
}

// finish breaks the connections, waits until their handlers have let go, and returns why serving
// ended, which is nil if parent did.
func (l *boundedListener) finish(parent context.Context, err error) error {
	l.cancel()
	l.Close()
	l.open.Wait()
	if parent.Err() != nil {
		return nil //nolint:nilerr // the caller asked for the end
	}
	return err
}

// abort wakes a connection's readers and writers. Close alone may only half close a multiplexed stream.
func abort(conn net.Conn) {
	_ = conn.SetDeadline(time.Now()) // it may be closed already
	conn.Close()
}

// A stream is a connection that can be half closed, and that may have been read ahead.
type stream struct {
	net.Conn
	reader   io.Reader
	released func() // nil, or called on Close
}

// withBuffered returns conn with the bytes that buffer took from it put back in front.
func withBuffered(conn net.Conn, buffer *bufio.Reader) net.Conn {
	ahead, _ := buffer.Peek(buffer.Buffered()) // they are there
	return &stream{Conn: conn, reader: io.MultiReader(bytes.NewReader(ahead), conn)}
}

func (s *stream) Read(p []byte) (int, error) { return s.reader.Read(p) }

func (s *stream) CloseWrite() error { return closeWrite(s.Conn) }

func (s *stream) Close() error {
	if s.released != nil {
		defer s.released()
	}
	return s.Conn.Close()
}

func closeWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return conn.Close()
}

// join copies both ways until both have ended, or either fails, or ctx ends. It closes far.
func join(ctx context.Context, near, far net.Conn) {
	defer far.Close()
	breakBoth := func() {
		_ = near.SetDeadline(time.Now()) // it may be closed already
		abort(far)
	}
	defer context.AfterFunc(ctx, breakBoth)()
	var copying sync.WaitGroup
	for _, pair := range [][2]net.Conn{{near, far}, {far, near}} {
		copying.Go(func() {
			if _, err := io.Copy(pair[0], pair[1]); err != nil || closeWrite(pair[0]) != nil {
				breakBoth()
			}
		})
	}
	copying.Wait()
}
