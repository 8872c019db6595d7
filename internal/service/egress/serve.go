package egress

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/support/errs"
)

const (
	maxHeaderBytes = 64 << 10
	headerTimeout  = 30 * time.Second
	idleTimeout    = time.Minute
	// maxIdlePerHost matches the parallel downloads of a package manager.
	maxIdlePerHost = 16
)

// Serve is an HTTP proxy on the listener until ctx ends, when it returns nil, or the listener fails.
// Before it returns it closes the listener and every connection.
func (p *Proxy) Serve(ctx context.Context, listener net.Listener) error {
	l := bound(ctx, listener)
	h := &handler{Proxy: p, life: l.ctx, transport: newTransport()}
	defer h.transport.CloseIdleConnections()
	server := &http.Server{
		Handler:           h,
		BaseContext:       func(net.Listener) context.Context { return l.ctx },
		MaxHeaderBytes:    maxHeaderBytes,
		ReadHeaderTimeout: headerTimeout,
		IdleTimeout:       idleTimeout,
		ErrorLog:          silent(),
	}
	return l.finish(ctx, server.Serve(l))
}

// Forward carries each connection of the listener to an address of the host, if the policy allows it
// at that moment. The addresses to forward are those of policy.LoopbackPorts. It ends as Serve does.
func (p *Proxy) Forward(ctx context.Context, listener net.Listener, to netip.AddrPort) error {
	l := bound(ctx, listener)
	for {
		near, err := l.Accept()
		if err != nil {
			return l.finish(ctx, err)
		}
		go func() { // finish waits for it, through near
			defer near.Close()
			p.forward(l.ctx, near, target{host: to.Addr().Unmap().String(), port: int(to.Port())})
		}()
	}
}

// forward closes a connection that fails, since it cannot know how to tell its client why. Judge has reported a refusal.
// A registry's clients speak HTTP, and get a 403: they take a closed connection for a fault, and retry for minutes.
func (p *Proxy) forward(ctx context.Context, near net.Conn, to target) {
	way, far, err := p.open(context.WithValue(ctx, fromKey{}, near.RemoteAddr().String()), to)
	switch {
	case err == nil:
		allowed, stop := p.whileAllowed(ctx, way)
		defer stop()
		join(allowed, near, far)
	case isRefusal(err) && p.options.IsRegistry != nil && p.options.IsRegistry(ctx, to.host, to.port):
		status, message := failure(to, err)
		answerOnce(near, status, message)
	}
}

// answerOnce gives an HTTP answer once the client has begun its request. It then reads on until the client leaves, since
// closing with the request unread would reset the connection, and might lose the answer.
func answerOnce(conn net.Conn, status int, message string) {
	defer time.AfterFunc(headerTimeout, func() { conn.Close() }).Stop()
	answer := http.Response{
		StatusCode: status, ProtoMajor: 1, ProtoMinor: 1, Close: true,
		ContentLength: int64(len(message)), Body: io.NopCloser(strings.NewReader(message)),
	}
	if _, err := io.CopyN(io.Discard, conn, 1); err == nil && answer.Write(conn) == nil {
		_, _ = io.Copy(io.Discard, conn)
	}
}

func (p *Proxy) open(ctx context.Context, to target) (route, net.Conn, error) {
	way, err := p.admit(ctx, "https", to)
	if err != nil {
		return way, nil, err
	}
	far, err := way.tunnel(ctx)
	return way, far, err
}

type handler struct {
	*Proxy
	life      context.Context // ends with Serve
	transport *http.Transport
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodConnect && r.URL.Scheme != "http" && r.URL.Scheme != "https" {
		http.Error(w, "sandbox-mcp: this is a proxy; it takes CONNECT, and requests for a whole http or https URL", http.StatusBadRequest)
		return
	}
	to, err := targetOf(r.URL)
	switch {
	case err != nil:
		http.Error(w, "sandbox-mcp: "+err.Error(), http.StatusBadRequest)
	case r.Method == http.MethodConnect:
		h.connect(w, r, to)
	default:
		h.relay(w, r, to)
	}
}

// connect does not use the request's context, which ends if the client half closes after its request.
func (h *handler) connect(w http.ResponseWriter, r *http.Request, to target) {
	var inner Interception
	var far net.Conn
	way, err := h.admit(context.WithValue(h.life, fromKey{}, r.RemoteAddr), "https", to)
	if err == nil {
		inner, err = h.intercept(h.life, way)
	}
	if err == nil && inner == nil {
		far, err = way.tunnel(h.life)
	}
	switch {
	case err != nil:
		w.Header().Set("Connection", "close") // what the client sent ahead is not a request
		fail(w, to, err)
		return
	case inner != nil:
		defer inner.Close()
	default:
		defer far.Close()
	}
	near, buffer, err := http.NewResponseController(w).Hijack()
	if err != nil {
		fail(w, to, err)
		return
	}
	defer near.Close()
	if _, err := io.WriteString(near, "HTTP/1.1 200 Connection established\r\n\r\n"); err != nil {
		return
	}
	allowed, stop := h.whileAllowed(h.life, way)
	defer stop()
	if inner != nil {
		serveIntercepted(allowed, withBuffered(near, buffer.Reader), to, inner)
	} else {
		join(allowed, withBuffered(near, buffer.Reader), far)
	}
}

// routeKey carries a request's route to the transport's dialler.
type routeKey struct{}

func (h *handler) relay(w http.ResponseWriter, r *http.Request, to target) {
	ctx := r.Context()
	if r.URL.Scheme == "https" {
		ctx = h.life // BusyBox's wget, which leaves TLS to the proxy, half closes, and that ends the request's context.
	}
	way, err := h.admit(context.WithValue(ctx, fromKey{}, r.RemoteAddr), r.URL.Scheme, to)
	var inner Interception
	if err == nil && r.URL.Scheme == "https" {
		inner, err = h.intercept(ctx, way)
	}
	if err != nil {
		fail(w, to, err)
		return
	}
	allowed, stop := h.whileAllowed(ctx, way)
	defer stop()
	if inner != nil {
		defer inner.Close()
		inner.ServeHTTP(w, r.WithContext(allowed))
		return
	}
	w.Header()["Content-Type"] = nil // or the server would guess one that the origin did not send
	relay := &httputil.ReverseProxy{
		Rewrite:       func(pr *httputil.ProxyRequest) { rewrite(pr, to) },
		Transport:     h.transport,
		FlushInterval: -1,
		ErrorLog:      silent(),
		ErrorHandler:  func(w http.ResponseWriter, _ *http.Request, err error) { fail(w, to, err) },
		ModifyResponse: func(*http.Response) error {
			// Or the answer's first byte would close the request's body under the transport, which then drops the rest.
			_ = http.NewResponseController(w).EnableFullDuplex()
			return nil
		},
	}
	relay.ServeHTTP(w, r.WithContext(context.WithValue(allowed, routeKey{}, way)))
}

// rewrite puts back what a reverse proxy drops and a forward proxy must not, and names the host as it was judged.
func rewrite(pr *httputil.ProxyRequest, to target) {
	pr.Out.URL.RawQuery = pr.In.URL.RawQuery
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values, ok := pr.In.Header[name]; ok {
			pr.Out.Header[name] = values
		}
	}
	pr.Out.URL.Host, pr.Out.Host = to.String(), to.String()
	if pr.In.URL.Port() == "" {
		pr.Out.Host = pr.Out.Host[:strings.LastIndexByte(pr.Out.Host, ':')]
	}
}

func newTransport() *http.Transport {
	return &http.Transport{
		Proxy: func(r *http.Request) (*url.URL, error) { return r.Context().Value(routeKey{}).(route).via, nil },
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			way := ctx.Value(routeKey{}).(route)
			if way.via != nil { // then address is the upstream proxy's
				return (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, network, address)
			}
			return way.tunnel(ctx)
		},
		DisableCompression:     true,
		MaxIdleConns:           maxConnections,
		MaxIdleConnsPerHost:    maxIdlePerHost,
		IdleConnTimeout:        idleTimeout,
		TLSHandshakeTimeout:    dialTimeout,
		ExpectContinueTimeout:  time.Second,
		MaxResponseHeaderBytes: 1 << 20,
	}
}

func fail(w http.ResponseWriter, to target, err error) {
	status, message := failure(to, err)
	http.Error(w, message, status)
}

func failure(to target, err error) (status int, message string) {
	status, what := http.StatusBadGateway, "could not connect"
	if isRefusal(err) {
		status, what = http.StatusForbidden, "refused the connection"
	}
	return status, fmt.Sprintf("sandbox-mcp %s to %s: %v", what, to, err)
}

func isRefusal(err error) bool {
	class := errs.ClassOf(err)
	return class == errs.Denied || class == errs.ApprovalRequired
}

// silent keeps a sandbox from filling the server's log with broken connections.
func silent() *log.Logger { return log.New(io.Discard, "", 0) }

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
