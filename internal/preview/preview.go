// Package preview makes a port in a sandbox reachable from the host, given only a way to dial it.
//
// A preview listens on the loopback alone. One that speaks HTTP answers only to loopback names and refuses
// requests from other sites, so a page in the user's browser cannot reach it, by DNS rebinding or otherwise.
// Raw TCP is passed on unread.
package preview

import (
	"context"
	"fmt"
	"hash/fnv"
	"net"
	"net/http"
	"sync"
	"time"

	"sandbox-mcp/internal/errs"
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

	// Substitute ports lie below the range that systems give to outgoing connections.
	firstSubstitute, substitutes = 20000, 12000
	substituteTries              = 8

	headerTimeout = 30 * time.Second
)

// Dial connects to a port in one sandbox. It is called for each connection, so it can outlive a restart.
// The connection must outlive ctx.
type Dial func(ctx context.Context, port int) (net.Conn, error)

// A Target is a port to offer.
type Target struct {
	Sandbox  string // its key
	Port     int
	Protocol Protocol
	Dial     Dial

	// SharesNetwork says that the sandbox uses this machine's ports, so the preview must not take the same one.
	SharesNetwork bool
}

func (t *Target) check() error {
	if t.Port < 1 || t.Port > maxPort {
		return errs.InvalidArgument.Errorf("port %d is not between 1 and %d", t.Port, maxPort)
	}
	switch t.Protocol {
	case "":
		t.Protocol = HTTP
	case HTTP, TCP, VNC:
	default:
		return errs.InvalidArgument.Errorf("protocol %q is not http, tcp or vnc", t.Protocol)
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
}

type identity struct {
	sandbox  string
	port     int
	protocol Protocol
}

type preview struct {
	url   string
	close func()
}

// Open returns the target's URL, which is the same for as long as the preview is open. It has the
// target's port number if that is free, and else one that follows from the sandbox and port.
// Nothing need be listening in the sandbox yet.
func (s *Set) Open(target Target) (string, error) {
	if err := target.check(); err != nil {
		return "", err
	}
	id := identity{target.Sandbox, target.Port, target.Protocol}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return "", errs.Unavailable.Errorf("the server is stopping, and opens no more previews")
	case s.previews[id] != nil:
		return s.previews[id].url, nil
	case len(s.previews) >= maxPreviews:
		return "", errs.LimitExceeded.Errorf("%d previews are open; destroy a sandbox to close its own", maxPreviews)
	case s.previews == nil:
		s.previews = map[identity]*preview{}
	}
	listener, err := s.listen(target)
	if err != nil {
		return "", errs.Unavailable.Errorf("open a port on this machine's loopback: %w", err)
	}
	s.previews[id] = serve(listener, target)
	return s.previews[id].url, nil
}

// CloseSandbox ends the previews of one sandbox, with their connections.
func (s *Set) CloseSandbox(key string) {
	s.closeIf(func(id identity) bool { return id.sandbox == key })
}

// Close ends every preview, and waits for their connections. It can be repeated.
func (s *Set) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.closeIf(func(identity) bool { return true })
}

func (s *Set) closeIf(selects func(identity) bool) {
	var closing sync.WaitGroup
	defer closing.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, p := range s.previews {
		if selects(id) {
			delete(s.previews, id)
			closing.Go(p.close)
		}
	}
}

func (s *Set) listen(target Target) (listener net.Listener, err error) {
	open := s.Listen
	if open == nil {
		open = func(address string) (net.Listener, error) { return net.Listen("tcp", address) }
	}
	hash := fnv.New32a()
	_, _ = fmt.Fprint(hash, target.Sandbox, target.Port, target.Protocol)
	ports := []int{target.Port}
	for i := range uint32(substituteTries) {
		ports = append(ports, firstSubstitute+int((hash.Sum32()+i)%substitutes))
	}
	for _, port := range append(ports, 0) {
		if port == target.Port && target.SharesNetwork {
			continue
		}
		if listener, err = open(fmt.Sprint("127.0.0.1:", port)); err == nil {
			break
		}
	}
	return listener, err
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
		worker.Go(func() { serveHTTP(ctx, listener, proxy(target)) })
	}
	return &preview{url: scheme + "://" + listener.Addr().String(), close: func() {
		cancel()
		_ = listener.Close()
		worker.Wait()
	}}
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
