package egress

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http/httpproxy"

	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
)

const patience = time.Minute

func loopback(t testing.TB) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	return listener
}

// start runs serve until the test ends or stop is called.
func start(t testing.TB, serve func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- serve(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		assert.NoError(t, <-done)
	})
	t.Cleanup(stop)
	return stop
}

// serve starts the proxy, and returns its address.
func (w *world) serve() string {
	listener := loopback(w.t)
	start(w.t, func(ctx context.Context) error { return w.Serve(ctx, listener) })
	return listener.Addr().String()
}

// host gives a server on loopback an allowed name, and returns it with the port.
func (w *world) host(name string, addr net.Addr) string {
	w.locked(func() {
		w.names[name] = []string{"127.0.0.1"}
		w.rules.Hosts.Allow = append(w.rules.Hosts.Allow, name, addr.String())
	})
	return fmt.Sprint(name, ":", addr.(*net.TCPAddr).Port)
}

func (w *world) origin(handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	w.t.Cleanup(server.Close)
	return w.host("origin.test", server.Listener.Addr())
}

// tcpServer handles each connection, and closes it afterwards.
func tcpServer(t testing.TB, handle func(net.Conn)) net.Addr {
	listener := loopback(t)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	return listener.Addr()
}

// shout answers only after the end of its input, so it needs a half close to arrive.
func shout(conn net.Conn) {
	input, _ := io.ReadAll(conn)
	_, _ = conn.Write(bytes.ToUpper(input))
}

func send(t testing.TB, address, format string, args ...any) net.Conn {
	conn, err := net.Dial("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = fmt.Fprintf(conn, format, args...)
	require.NoError(t, err)
	return conn
}

// rest returns all that arrives. A reset ends it as a close does.
func rest(conn io.Reader) string {
	all, _ := io.ReadAll(conn)
	return string(all)
}

func finish(conn net.Conn) string {
	_ = closeWrite(conn) // the other side may have gone first
	return rest(conn)
}

func readUntil(t testing.TB, conn net.Conn, end string) string {
	var got []byte
	for one := make([]byte, 1); !bytes.HasSuffix(got, []byte(end)); got = append(got, one[0]) {
		_, err := io.ReadFull(conn, one)
		require.NoError(t, err, "after %q", got)
	}
	return string(got)
}

func TestPlainRequestsPassUnchangedButForHopByHopHeaders(t *testing.T) {
	w := newWorld(t)
	origin := w.origin(func(rw http.ResponseWriter, r *http.Request) {
		rw.Header()["Content-Type"] = nil
		rw.Header().Set("Keep-Alive", "timeout=5")
		fmt.Fprintln(rw, r.Host, r.RequestURI, r.Header, rest(r.Body))
	})
	reply := rest(send(t, w.serve(), "POST http://%s/a%%2Fb?x=1;y HTTP/1.1\r\nHost: other.test\r\nConnection: close, X-Hop\r\nX-Hop: 1\r\n"+
		"Proxy-Authorization: x\r\nProxy-Connection: x\r\nX-Forwarded-For: me\r\nContent-Length: 4\r\n\r\nbody", origin))
	assert.Contains(t, reply, origin+" /a%2Fb?x=1;y map[Content-Length:[4] X-Forwarded-For:[me]] body")
	assert.NotContains(t, reply, "Keep-Alive")
	assert.NotContains(t, reply, "Content-Type")
}

func TestEachRequestOfAConnectionIsJudged(t *testing.T) {
	w := newWorld(t)
	origin := w.origin(func(rw http.ResponseWriter, _ *http.Request) { fmt.Fprint(rw, "hello") })
	request := "GET http://" + origin + "/ HTTP/1.1\r\nHost: x\r\n\r\n"
	conn := send(t, w.serve(), "%s", request)
	readUntil(t, conn, "hello")
	w.locked(func() { w.rules.Hosts.Deny = []string{"origin.test"} })
	fmt.Fprint(conn, request)
	assert.Regexp(t, "(?s)403 Forbidden.*refused the connection to "+origin, readUntil(t, conn, `deny rule "origin.test"`))
}

func TestResponsesStreamAndUpgrade(t *testing.T) {
	w := newWorld(t)
	origin := w.origin(func(rw http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Upgrade") == "" {
			fmt.Fprint(rw, "first")
			_ = http.NewResponseController(rw).Flush()
			<-r.Context().Done()
			return
		}
		conn, _, _ := http.NewResponseController(rw).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: shout\r\n\r\n")
		shout(conn)
	})
	proxy := w.serve()
	readUntil(t, send(t, proxy, "GET http://%s/ HTTP/1.1\r\nHost: x\r\n\r\n", origin), "first")

	conn := send(t, proxy, "GET http://%s/ HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: shout\r\n\r\n", origin)
	assert.Contains(t, readUntil(t, conn, "\r\n\r\n"), "101")
	fmt.Fprint(conn, "ping")
	assert.Equal(t, "PING", finish(conn))
}

func TestAnAnswerMayBeginBeforeTheRequestEnds(t *testing.T) {
	w := newWorld(t)
	origin := w.origin(func(rw http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(rw)
		_ = control.EnableFullDuplex()
		fmt.Fprint(rw, "first")
		_ = control.Flush()
		fmt.Fprint(rw, strings.ToUpper(rest(r.Body)))
	})
	conn := send(t, w.serve(), "POST http://%s/ HTTP/1.1\r\nHost: x\r\nContent-Length: 4\r\n\r\nbo", origin)
	readUntil(t, conn, "first")
	fmt.Fprint(conn, "dy")
	readUntil(t, conn, "BODY")
}

func TestTunnelKeepsEarlyBytesAndHalfCloses(t *testing.T) {
	w := newWorld(t)
	far := w.host("far.test", tcpServer(t, shout))
	// Nothing listens on the first address, so the second is needed.
	w.names["far.test"] = []string{"::1", "127.0.0.1"}
	w.rules.Hosts.Allow = append(w.rules.Hosts.Allow, "::1")
	conn := send(t, w.serve(), "CONNECT %s HTTP/1.1\r\n\r\nearly", far)
	assert.Equal(t, "HTTP/1.1 200 Connection established\r\n\r\nEARLY", finish(conn))
	w.locked(func() { assert.Equal(t, []string{"far.test"}, w.looked, "what was judged is what is dialled") })
}

func TestATunnelEndsWhenThePolicyWithdrawsIt(t *testing.T) {
	w := newWorld(t)
	to := w.host("echo.test", tcpServer(t, func(conn net.Conn) { _, _ = io.Copy(conn, conn) }))
	conn := send(t, w.serve(), "CONNECT %s HTTP/1.1\r\nHost: x\r\n\r\nfirst", to)
	readUntil(t, conn, "first")
	w.locked(func() { w.rules.Hosts.Deny = []string{"echo.test"} })
	_, err := conn.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
}

func TestFailuresSayWhy(t *testing.T) {
	w := newWorld(t)
	// Nothing listens on a client's own port, and no other program can start to while it is open.
	down := w.host("down.test", send(t, tcpServer(t, shout).String(), "").LocalAddr())
	proxy := w.serve()
	for line, want := range map[string]string{
		"CONNECT new.test:443":     "403.*new.test:443: run approve",
		"GET https://new.test/":    "403.*new.test:443: run approve",
		"CONNECT " + down:          "502.*could not connect to " + down,
		"GET http://" + down + "/": "502.*refused",
		"CONNECT new.test":         "400.*port",
		"GET /":                    "400.*this is a proxy",
		"GET ftp://new.test/":      "400.*this is a proxy",
		"GET /" + strings.Repeat("x", 2*maxHeaderBytes): "431",
	} {
		assert.Regexp(t, "(?s)^HTTP/1.1 "+want, rest(send(t, proxy, "%s HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n", line)))
	}
}

func TestUpstreamProxy(t *testing.T) {
	upstream := tcpServer(t, func(conn net.Conn) {
		r, err := http.ReadRequest(bufio.NewReader(conn))
		switch {
		case err != nil:
		case r.Header.Get("Proxy-Authorization") != "Basic bWU6c2VjcmV0":
			fmt.Fprint(conn, "HTTP/1.1 407 Who\r\n\r\n")
		default:
			fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n\r\nupstream saw %s %s", r.Method, r.RequestURI)
		}
	}).String()
	proxy := newWorld(t, "far.test").through("http://me:secret@"+upstream, "").serve()
	assert.Contains(t, finish(send(t, proxy, "CONNECT FAR.test:443 HTTP/1.1\r\n\r\n")), "upstream saw CONNECT far.test:443")
	assert.Contains(t, rest(send(t, proxy, "GET http://far.test/x HTTP/1.0\r\n\r\n")), "upstream saw GET http://far.test/x")

	proxy = newWorld(t, "far.test").through("http://me:wrong@"+upstream, "").serve()
	reply := finish(send(t, proxy, "CONNECT far.test:443 HTTP/1.1\r\n\r\n"))
	assert.Regexp(t, "(?s)502.*own proxy.*407", reply)
	assert.NotContains(t, reply, "wrong")
}

func TestUpstreamSOCKS(t *testing.T) {
	upstream := tcpServer(t, func(conn net.Conn) {
		request := make([]byte, 5+len("far.test")+2)
		_, _ = io.ReadFull(conn, request[:3])
		_, _ = conn.Write([]byte{5, 0})
		_, _ = io.ReadFull(conn, request)
		_, _ = conn.Write(append([]byte{5, 0, 0, 1, 0, 0, 0, 0, 0, 0}, request...))
	})
	proxy := newWorld(t, "far.test").through("socks5://"+upstream.String(), "").serve()
	assert.Contains(t, finish(send(t, proxy, "CONNECT far.test:443 HTTP/1.1\r\n\r\n")), "far.test\x01\xbb")
}

func TestForwardedPortIsJudgedOnEachConnection(t *testing.T) {
	far := tcpServer(t, shout).String()
	w, near := newWorld(t, far), loopback(t)
	start(t, func(ctx context.Context) error { return w.Forward(ctx, near, netip.MustParseAddrPort(far)) })
	assert.Equal(t, "ONE", finish(send(t, near.Addr().String(), "one")))
	w.locked(func() { w.rules = policy.Rules{} })
	assert.Empty(t, rest(send(t, near.Addr().String(), "")))
}

func TestRefusedRegistryPortAnswersInHTTP(t *testing.T) {
	far := tcpServer(t, shout).String()
	w, near := newWorld(t), loopback(t)
	w.options.IsRegistry = func(context.Context, string, int) bool { return true }
	start(t, func(ctx context.Context) error { return w.Forward(ctx, near, netip.MustParseAddrPort(far)) })
	answer := finish(send(t, near.Addr().String(), "GET /tape HTTP/1.1\r\nHost: x\r\n\r\n"))
	assert.Regexp(t, "(?s)^HTTP/1.1 403 Forbidden.*refused the connection to "+far, answer)
}

func TestOverTheGuestsStream(t *testing.T) {
	w := newWorld(t)
	far := w.host("far.test", tcpServer(t, shout))
	origin := w.origin(func(rw http.ResponseWriter, _ *http.Request) { fmt.Fprint(rw, "hello") })
	listener, err := wire.Listen(t.Context(), guesttest.Start(t, t.TempDir()), "proxy", 0)
	require.NoError(t, err)
	stop := start(t, func(ctx context.Context) error { return w.Serve(ctx, listener) })
	proxy := listener.Addr().String()

	big := strings.Repeat("x", 1<<20)
	assert.Len(t, finish(send(t, proxy, "CONNECT %s HTTP/1.1\r\n\r\n%s", far, big)), len(big)+len("HTTP/1.1 200 Connection established\r\n\r\n"))
	kept := send(t, proxy, "")
	for range 3 {
		fmt.Fprintf(kept, "GET http://%s/ HTTP/1.1\r\nHost: x\r\n\r\n", origin)
		readUntil(t, kept, "hello")
	}
	open := send(t, proxy, "CONNECT %s HTTP/1.1\r\n\r\n", far)
	readUntil(t, open, "\r\n\r\n")
	stop()
	assert.Empty(t, rest(open)+rest(kept))
}

func TestConnectionsAreBounded(t *testing.T) {
	inner := loopback(t)
	l := bound(t.Context(), inner)
	for range maxConnections - 1 {
		l.slots <- struct{}{}
	}
	send(t, inner.Addr().String(), "")
	last, err := l.Accept()
	require.NoError(t, err)
	assert.Len(t, l.slots, cap(l.slots))
	last.Close()
	last.Close()
	assert.Len(t, l.slots, maxConnections-1)
	require.ErrorIs(t, l.finish(t.Context(), net.ErrClosed), net.ErrClosed)
}

// FuzzRequest checks that whatever a client sends, only a canonical host is judged, and that nothing
// which was refused is resolved. The judge refuses everything, so nothing is dialled.
func FuzzRequest(f *testing.F) {
	for _, line := range []string{"CONNECT a.test:443", "GET http://0x7f.1/", "GET http://u@[::ffff:127.0.0.1]:80/", "GET https://bücher.test./", "CONNECT /x", "OPTIONS *"} {
		f.Add([]byte(line + " HTTP/1.1\r\nHost: x\r\n\r\n"))
	}
	stateDir := f.TempDir()
	f.Fuzz(func(t *testing.T, raw []byte) {
		request, err := http.ReadRequest(bufio.NewReader(bytes.NewReader(raw)))
		if err != nil {
			return
		}
		w := &world{t: t}
		judge := func(_ context.Context, r Request) error {
			again, err := targetOf(&url.URL{Host: r.Subject()})
			require.NoError(t, err)
			require.Equal(t, target{r.Host, r.Port}, again)
			return errs.Denied
		}
		h := &handler{Proxy: New(Options{Policy: w.policy, Judge: judge, Resolver: w, StateDir: stateDir, Upstream: &httpproxy.Config{}}), life: t.Context()}
		recorder := httptest.NewRecorder()
		h.ServeHTTP(recorder, request)
		require.Contains(t, []int{http.StatusBadRequest, http.StatusForbidden}, recorder.Code)
		require.Empty(t, w.looked)
	})
}

func BenchmarkTunnel(b *testing.B) {
	w := newWorld(b)
	far := w.host("far.test", tcpServer(b, func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) }))
	conn := send(b, w.serve(), "CONNECT %s HTTP/1.1\r\n\r\n", far)
	block := make([]byte, 1<<20)
	b.SetBytes(int64(len(block)))
	for b.Loop() {
		_, err := conn.Write(block)
		require.NoError(b, err)
	}
}
