// Package ports carries TCP connections between the sandbox's loopback and the host, in both
// directions. Each side may close its half alone.
package ports

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
)

const (
	maxWaiting = 1024 // connections that one host has not yet taken
	maxPort    = 65535

	// deliveryTimeout is how long a program may take to read what the host sent before it closed.
	deliveryTimeout     = 30 * time.Second
	acceptRetryInterval = 50 * time.Millisecond
	connectSlotTimeout  = 10 * time.Millisecond
)

// A Router holds the ports on which the guest listens for a host's services, such as the proxy.
type Router struct {
	workers  sync.WaitGroup
	previews previews

	mu       sync.Mutex
	services map[string]*service
	waiting  map[uint64]waiter
	count    uint64
}

// A service keeps its port even while no host serves it, so that no command can take the port.
type service struct {
	listener *net.TCPListener
	hosts    []*host // oldest connection first
}

type host struct {
	connection uint64
	outOfReach func() bool
	incoming   chan wire.Incoming
}

type waiter struct {
	conn *net.TCPConn
	host *host
}

// NewRouter returns a router without services.
func NewRouter() *Router {
	return &Router{services: map[string]*service{}, waiting: map[uint64]waiter{}, previews: previews{open: map[*preview]int{}}}
}

// Handle serves the methods about ports.
func (r *Router) Handle(mux *wire.Mux) {
	wire.PortDial.Handle(mux, dial)
	wire.PortListen.Handle(mux, r.listen)
	wire.PortAccept.Handle(mux, r.take)
	wire.PreviewHold.Handle(mux, r.previews.hold)
	wire.PreviewClose.Handle(mux, r.previews.close)
}

// Close releases the ports. The handlers must have returned.
func (r *Router) Close() {
	for _, s := range r.services {
		_ = s.listener.Close()
	}
	r.workers.Wait()
}

func loopback(port int) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), uint16(port))
}

func dial(ctx context.Context, port int, stream *wire.Stream) error {
	if port < 1 || port > maxPort {
		return errs.InvalidArgument.Errorf("port %d is not between 1 and %d", port, maxPort)
	}
	conn, err := connect(ctx, loopback(port))
	if err != nil { // A server told to listen on "localhost" often takes ::1 alone.
		conn, _ = connect(ctx, netip.AddrPortFrom(netip.IPv6Loopback(), uint16(port)))
	}
	if conn == nil {
		return errs.Unavailable.Errorf("nothing answers on port %d in the sandbox; start the server there first (%w)", port, err)
	}
	defer conn.Close()
	if err := stream.Send(wire.None{}); err != nil {
		return err
	}
	return join(ctx, conn, stream)
}

// connect releases its slot after a moment. A server with a full backlog can keep it waiting, and that needs no thread.
func connect(ctx context.Context, address netip.AddrPort) (*net.TCPConn, error) {
	threads.Quick.Enter()
	leave := sync.OnceFunc(threads.Quick.Leave)
	defer leave()
	defer time.AfterFunc(connectSlotTimeout, leave).Stop()
	return new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, address)
}

// join copies both ways, until both have ended or one fails.
func join(ctx context.Context, conn *net.TCPConn, stream *wire.Stream) error {
	stop := context.AfterFunc(ctx, func() {
		_ = conn.SetReadDeadline(time.Now())
		_ = conn.SetWriteDeadline(time.Now().Add(deliveryTimeout))
	})
	defer stop()
	delivered := make(chan struct{})
	stream.Go(func() {
		defer close(delivered)
		_, _ = io.Copy(threads.Polled(conn), stream)
		threads.Quick.Do(func() { _ = conn.CloseWrite() })
	})
	_, err := io.Copy(stream, threads.Polled(conn))
	if err == nil {
		err = stream.CloseWrite()
	}
	if err != nil && ctx.Err() == nil {
		return errs.Unavailable.Errorf("the connection in the sandbox broke: %w", err)
	}
	<-delivered
	return nil
}

func (r *Router) listen(ctx context.Context, request wire.ListenRequest, stream *wire.Stream) error {
	h := &host{connection: wire.ConnectionOf(ctx), outOfReach: wire.OutOfReach(ctx), incoming: make(chan wire.Incoming, maxWaiting)}
	s, err := r.register(request, h)
	if err != nil {
		return err
	}
	defer r.unregister(s, h)
	for err = stream.Send(s.port()); err == nil; {
		select {
		case incoming := <-h.incoming:
			err = stream.Send(incoming)
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

func (s *service) port() int { return s.listener.Addr().(*net.TCPAddr).Port }

func (r *Router) register(request wire.ListenRequest, h *host) (*service, error) {
	if request.Port < 0 || request.Port > maxPort {
		return nil, errs.InvalidArgument.Errorf("port %d is not between 0 and %d", request.Port, maxPort)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.services[request.Service]
	if s == nil {
		listener, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(loopback(request.Port)))
		if errors.Is(err, syscall.EADDRINUSE) {
			return nil, errs.Conflict.Errorf("port %d is in use in the sandbox, and %s needs it", request.Port, request.Service)
		} else if err != nil {
			return nil, errs.Unavailable.Errorf("listen for %s in the sandbox: %w", request.Service, err)
		}
		s = &service{listener: listener}
		r.services[request.Service] = s
		r.workers.Go(func() { r.accept(s) })
	}
	if request.Port != 0 && request.Port != s.port() {
		return nil, errs.Conflict.Errorf("%s is on port %d in the sandbox, not %d; stop the sandbox to move it", request.Service, s.port(), request.Port)
	}
	younger := slices.IndexFunc(s.hosts, func(other *host) bool { return other.connection > h.connection })
	if younger < 0 {
		younger = len(s.hosts)
	}
	s.hosts = slices.Insert(s.hosts, younger, h)
	return s, nil
}

// unregister passes the connections that h has not taken to the next host.
func (r *Router) unregister(s *service, h *host) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s.hosts = slices.DeleteFunc(s.hosts, func(other *host) bool { return other == h })
	var orphans []*net.TCPConn
	for id, w := range r.waiting {
		if w.host == h {
			delete(r.waiting, id)
			orphans = append(orphans, w.conn)
		}
	}
	for _, conn := range orphans {
		r.route(s, conn)
	}
}

func (r *Router) accept(s *service) {
	for {
		conn, err := s.listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // Out of descriptors, for now.
			time.Sleep(acceptRetryInterval)
			continue
		}
		r.mu.Lock()
		r.route(s, conn)
		r.mu.Unlock()
	}
}

// route gives a connection to the oldest host that is in reach. If none is, it waits for the oldest.
func (r *Router) route(s *service, conn *net.TCPConn) {
	i := max(slices.IndexFunc(s.hosts, func(h *host) bool { return !h.outOfReach() }), 0)
	if len(s.hosts) == 0 || len(r.waiting) >= maxWaiting || len(s.hosts[i].incoming) == maxWaiting {
		_ = conn.SetLinger(0) // A reset, which no client mistakes for an empty answer.
		_ = conn.Close()
		return
	}
	r.count++
	r.waiting[r.count] = waiter{conn, s.hosts[i]}
	s.hosts[i].incoming <- wire.Incoming{Number: r.count, Peer: conn.RemoteAddr().(*net.TCPAddr).Port}
}

func (r *Router) take(ctx context.Context, id uint64, stream *wire.Stream) error {
	r.mu.Lock()
	w, ok := r.waiting[id]
	delete(r.waiting, id)
	r.mu.Unlock()
	if !ok {
		return errs.Unavailable.Errorf("the connection has gone to another host")
	}
	defer w.conn.Close()
	return join(ctx, w.conn, stream)
}

// closeTimeout is how long a host may take to close a preview.
const closeTimeout = 5 * time.Second

// previews knows which ports hosts show, so that one process can close the preview of another.
type previews struct {
	mu   sync.Mutex
	open map[*preview]int // the port
}

type preview struct {
	askToClose func()
	closed     chan struct{}
}

func (s *previews) hold(ctx context.Context, port int, stream *wire.Stream) error {
	asked, ask := context.WithCancel(ctx)
	defer ask()
	p := &preview{askToClose: ask, closed: make(chan struct{})}
	s.mu.Lock()
	s.open[p] = port
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.open, p)
		close(p.closed)
	}()
	if err := stream.Send(wire.None{}); err != nil {
		return err
	}
	<-asked.Done()
	_ = stream.CloseWrite() // It fails only with ctx.
	<-ctx.Done()
	return nil
}

func (s *previews) close(ctx context.Context, port int) (found bool, err error) {
	var closing []*preview
	s.mu.Lock()
	for p, shown := range s.open {
		if shown == port {
			p.askToClose()
			closing = append(closing, p)
		}
	}
	s.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	for _, p := range closing {
		select {
		case <-p.closed:
		case <-ctx.Done():
			return false, errs.Unavailable.Errorf("the process that opened the preview of port %d does not answer; end that process", port)
		}
	}
	return len(closing) > 0, nil
}
