package wire

import (
	"context"
	"net"
	"sync"
	"time"
)

// The methods behind [Dial] and [Listen].
const (
	// PortDial answers with None once it is connected; raw bytes follow.
	PortDial StreamMethod[int] = "port.dial"
	// PortListen answers with the port, and then with an [Incoming] for each connection.
	PortListen StreamMethod[ListenRequest] = "port.listen"
	// PortAccept takes the connection of that number; raw bytes follow.
	PortAccept StreamMethod[uint64] = "port.accept"
)

// The methods that tie a preview on a host to its sandbox. Each takes the port inside.
const (
	// PreviewHold is behind [HoldPreview].
	PreviewHold StreamMethod[int] = "preview.hold"
	// PreviewClose has every host close its previews of a port, waits for that, and reports whether there were any.
	PreviewClose Method[int, bool] = "preview.close"
)

// HoldPreview tells the guest that this host shows a port. The stream outlives ctx. Reading it returns
// when the preview must end, because of [PreviewClose] or because the sandbox has stopped. Close it
// once the preview has ended.
func HoldPreview(ctx context.Context, s *Session, port int) (*Stream, error) {
	return openLasting(ctx, s, PreviewHold, port, &None{})
}

// MaxAccepted is how many connections of one [Listener] may be open at once. More wait their turn.
const MaxAccepted = 256

// An Incoming is a connection that waits for [PortAccept].
type Incoming struct {
	Number uint64
	Peer   int // the port that it comes from
}

// A ListenRequest registers a connection for a service.
type ListenRequest struct {
	Service string
	Port    int
}

// Dial connects to a port on the sandbox's loopback. The connection outlives ctx, and has a CloseWrite
// method. A port on which nothing listens is errs.Unavailable.
func Dial(ctx context.Context, s *Session, port int) (net.Conn, error) {
	stream, err := openLasting(ctx, s, PortDial, port, &None{})
	if err != nil {
		return nil, err
	}
	return &conn{Stream: stream, port: port, peer: port}, nil
}

// openLasting opens a stream that outlives ctx, which bounds the wait for its first message.
func openLasting[Req any](ctx context.Context, s *Session, method StreamMethod[Req], request Req, first any) (*Stream, error) {
	stream, err := method.Open(context.WithoutCancel(ctx), s, request)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	err = stream.recvOne(first)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = stream.Close()
		return nil, err
	}
	return stream, nil
}

// A Listener accepts, on the host, connections to a port on the sandbox's loopback.
type Listener struct {
	session   *Session
	stream    *Stream
	port      int
	accepting sync.Mutex
	slots     chan struct{}
	closed    chan struct{}
	close     func()
}

// Listen has the guest listen on 127.0.0.1 for a service. Port 0 is chosen once, and then stays the
// service's while the guest lives. Each connection goes to the oldest session that listens for the
// service; with none it is closed at once. The listener outlives ctx. A port that something else
// holds is errs.Conflict.
func Listen(ctx context.Context, s *Session, service string, port int) (*Listener, error) {
	l := &Listener{session: s, slots: make(chan struct{}, MaxAccepted), closed: make(chan struct{})}
	l.close = sync.OnceFunc(func() { close(l.closed) })
	stream, err := openLasting(ctx, s, PortListen, ListenRequest{Service: service, Port: port}, &l.port)
	if err != nil {
		return nil, err
	}
	l.stream = stream
	return l, nil
}

// Port is the port inside the sandbox.
func (l *Listener) Port() int { return l.port }

// Addr is the address inside the sandbox.
func (l *Listener) Addr() net.Addr { return loopback(l.port) }

// Accept gives the next connection, which has a CloseWrite method. It always fails once the
// listener or its session is closed.
func (l *Listener) Accept() (net.Conn, error) {
	l.accepting.Lock()
	defer l.accepting.Unlock()
	select {
	case l.slots <- struct{}{}:
	case <-l.closed:
		return nil, net.ErrClosed
	case <-l.session.Done():
		return nil, l.session.link.lost()
	}
	release := sync.OnceFunc(func() { <-l.slots })
	var incoming Incoming
	if err := l.stream.recvOne(&incoming); err != nil {
		release()
		return nil, err
	}
	stream, err := PortAccept.Open(context.Background(), l.session, incoming.Number)
	if err != nil {
		release()
		return nil, err
	}
	return &conn{Stream: stream, port: l.port, peer: incoming.Peer, release: release}, nil
}

// Close hands the service to the next session. Accepted connections stay open.
func (l *Listener) Close() error {
	l.close()
	return l.stream.Close()
}

func loopback(port int) net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port} }

// A conn is a stream of raw bytes as a [net.Conn].
type conn struct {
	*Stream
	port    int
	peer    int
	release func()
	reading sync.Mutex
}

func (c *conn) Read(p []byte) (int, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	return c.Stream.Read(p)
}

func (c *conn) Close() error {
	if c.release != nil {
		c.release()
	}
	return c.Stream.Close()
}

func (c *conn) LocalAddr() net.Addr  { return loopback(c.port) }
func (c *conn) RemoteAddr() net.Addr { return loopback(c.peer) }

func (c *conn) SetDeadline(t time.Time) error      { return c.setDeadline(c.raw.SetDeadline, t) }
func (c *conn) SetReadDeadline(t time.Time) error  { return c.setDeadline(c.raw.SetReadDeadline, t) }
func (c *conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(c.raw.SetWriteDeadline, t) }

// setDeadline must not undo the deadline by which Close interrupts.
func (c *conn) setDeadline(set func(time.Time) error, t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.aborted != nil {
		return c.aborted
	}
	return set(t)
}
