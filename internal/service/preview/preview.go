// Package preview makes a port in a sandbox reachable from the host, given only a way to dial it.
//
// A preview listens on the loopback alone. One that speaks HTTP answers only to loopback names and refuses
// requests from other sites, so a page in the user's browser cannot reach it, by DNS rebinding or otherwise.
// Raw TCP is passed on unread.
package preview

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"net"
	"net/http"
	"sync"
	"syscall"
	"time"

	"sandbox-mcp/internal/support/errs"
)

// A Protocol says how a port is offered.
type Protocol string

// The protocols. The empty one is HTTP.
const (
	HTTP Protocol = "http" // with WebSockets and event streams
	TCP  Protocol = "tcp"
	VNC  Protocol = "vnc" // as a WebSocket, the way noVNC wants it
)

const (
	maxPreviews = 256
	maxPort     = 65535

	// The host's ports lie above those of development servers, and below the range that systems give to
	// outgoing connections.
	firstHostPort, hostPorts = 20000, 12000
	hostPortTries            = 8

	headerTimeout = 30 * time.Second
)

// Dial connects to a port in one sandbox. It is called for each connection.
// The connection must outlive ctx.
type Dial func(ctx context.Context, port int) (net.Conn, error)

// A Target is a port to offer.
type Target struct {
	Sandbox  string // its key
	Port     int
	Protocol Protocol
	Dial     Dial

	// HostPort is the port to take on this machine. Zero is any but Port, which the user's own server
	// may need: tests that expect that server must not reach the sandbox's.
	HostPort int
}

// Check refuses a target that cannot be offered, and fills in its protocol.
func (t *Target) Check() error {
	if t.Port < 1 || t.Port > maxPort {
		return errs.InvalidArgument.Errorf("port must be from 1 to %d, and is %d", maxPort, t.Port)
	}
	if t.HostPort < 0 || t.HostPort > maxPort {
		return errs.InvalidArgument.Errorf("host_port must be from 1 to %d, and is %d", maxPort, t.HostPort)
	}
	switch t.Protocol {
	case "":
		t.Protocol = HTTP
	case HTTP, TCP, VNC:
	default:
		return errs.InvalidArgument.Errorf("protocol must be http, tcp or vnc, and is %.40q", t.Protocol)
	}
	return nil
}

// A Set holds open previews. The zero value is ready, and is safe for concurrent use.
type Set struct {
	// Listen, if set, opens TCP listeners in place of net.Listen.
	Listen func(address string) (net.Listener, error)

	mu       sync.Mutex
	previews map[identity]*preview
	closed   bool
	watchers sync.WaitGroup
}

type identity struct {
	sandbox  string
	port     int
	protocol Protocol
}

type preview struct {
	url      string
	hostPort int
	stop     func()
	hold     io.Closer
	ended    chan struct{}
}

// Open returns the target's URL, and a channel that is closed when the preview has ended. Nothing need be
// listening in the sandbox yet. The port follows from the sandbox and the target, so it is the same next time.
//
// The preview ends when a read of hold returns. The set closes hold once the port is free again, or if Open
// fails. Opening a preview that is open replaces its hold, and moves it if the target names another host port.
func (s *Set) Open(target Target, hold io.ReadCloser) (url string, ended <-chan struct{}, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer func() {
		if err != nil {
			_ = hold.Close()
		}
	}()
	if err := target.Check(); err != nil {
		return "", nil, err
	}
	id := identity{target.Sandbox, target.Port, target.Protocol}
	p := s.previews[id]
	switch {
	case s.closed:
		return "", nil, errs.Unavailable.Errorf("the server is stopping, and opens no more previews")
	case p == nil && len(s.previews) >= maxPreviews:
		return "", nil, errs.LimitExceeded.Errorf("%d previews are open; close one first", maxPreviews)
	case p != nil && (target.HostPort == 0 || target.HostPort == p.hostPort):
		_ = p.hold.Close()
	default:
		listener, err := s.listen(target)
		if err != nil {
			return "", nil, err
		}
		if p != nil {
			s.end(id)
		}
		if s.previews == nil {
			s.previews = map[identity]*preview{}
		}
		p = serve(listener, target)
		s.previews[id] = p
	}
	p.hold = hold
	s.watchers.Go(func() {
		_, _ = hold.Read(make([]byte, 1))
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.previews[id] == p && p.hold == hold {
			s.end(id)
		}
	})
	return p.url, p.ended, nil
}

// CloseSandbox ends the previews of one sandbox, with their connections.
func (s *Set) CloseSandbox(key string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id := range s.previews {
		if id.sandbox == key {
			s.end(id)
		}
	}
}

// Close ends every preview, and waits for their connections. It can be repeated.
func (s *Set) Close() {
	defer s.watchers.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for id := range s.previews {
		s.end(id)
	}
}

// end needs mu held, so that the port is free for the next Open.
func (s *Set) end(id identity) {
	p := s.previews[id]
	delete(s.previews, id)
	p.stop()
	_ = p.hold.Close()
	close(p.ended)
}

func (s *Set) listen(target Target) (listener net.Listener, err error) {
	open := s.Listen
	if open == nil {
		open = func(address string) (net.Listener, error) { return net.Listen("tcp", address) }
	}
	ports := []int{target.HostPort}
	if target.HostPort == 0 {
		ports = candidates(target)
	}
	for _, port := range ports {
		if listener, err = open(fmt.Sprint("127.0.0.1:", port)); err == nil {
			return listener, nil
		}
	}
	if target.HostPort != 0 && errors.Is(err, syscall.EADDRINUSE) {
		return nil, errs.Conflict.Errorf("port %d of this machine is in use; ask for another host port, or for none", target.HostPort)
	}
	return nil, errs.Unavailable.Errorf("open a port on this machine's loopback: %w", err)
}

// candidates lists the host's ports to try. The last, zero, is any.
func candidates(target Target) (ports []int) {
	hash := fnv.New32a()
	_, _ = fmt.Fprint(hash, target.Sandbox, target.Port, target.Protocol)
	for i := range uint32(hostPortTries) {
		if port := firstHostPort + int((hash.Sum32()+i)%hostPorts); port != target.Port {
			ports = append(ports, port)
		}
	}
	return append(ports, 0)
}

func serve(listener net.Listener, target Target) *preview {
	ctx, cancel := context.WithCancel(context.Background())
	var worker sync.WaitGroup
	scheme := string(target.Protocol)
	switch target.Protocol {
	case TCP:
		worker.Go(func() { serveTCP(ctx, listener, target) })
	case VNC:
		scheme = "ws"
		worker.Go(func() { serveHTTP(ctx, listener, tunnel(target)) })
	default:
		handler := underOwnName(target)
		if target.HostPort != 0 { // Its address is registered somewhere, as that of an OAuth callback is.
			handler = proxy(target, true)
		}
		worker.Go(func() { serveHTTP(ctx, listener, handler) })
	}
	return &preview{
		url: scheme + "://" + listener.Addr().String(), hostPort: listener.Addr().(*net.TCPAddr).Port, ended: make(chan struct{}),
		stop: func() {
			cancel()
			_ = listener.Close()
			worker.Wait()
		},
	}
}

func serveHTTP(ctx context.Context, listener net.Listener, handler http.Handler) {
	var serving sync.RWMutex // The server itself does not wait for upgraded connections.
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			serving.RLock()
			defer serving.RUnlock()
			if reason := refusal(r); reason != "" {
				http.Error(w, reason, http.StatusForbidden)
			} else if ctx.Err() == nil {
				handler.ServeHTTP(w, r)
			}
		}),
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ReadHeaderTimeout: headerTimeout,
		ErrorLog:          silent(),
	}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	_ = server.Serve(listener)
	serving.Lock()
	defer serving.Unlock()
}
