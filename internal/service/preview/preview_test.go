package preview

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

// In a network of their own, no other program takes a port that these tests have found free.
func TestMain(m *testing.M) {
	testenv.GoOffline()
	goleak.VerifyTestMain(m)
}

// throughGuest dials this machine's loopback by way of a real guest.
func throughGuest(t *testing.T) Dial {
	session := guesttest.Start(t, t.TempDir())
	return func(ctx context.Context, port int) (net.Conn, error) { return wire.Dial(ctx, session, port) }
}

func refuse(context.Context, int) (net.Conn, error) {
	return nil, errs.Unavailable.Errorf("nothing answers")
}

func listenLocally(t *testing.T) (net.Listener, int) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener, listener.Addr().(*net.TCPAddr).Port
}

func freePort(t *testing.T) int {
	listener, port := listenLocally(t)
	require.NoError(t, listener.Close())
	return port
}

// newHold returns a hold that lasts until it is closed.
func newHold() *io.PipeReader {
	hold, _ := io.Pipe()
	return hold
}

func open(t *testing.T, target Target) (*Set, string) {
	set := new(Set)
	t.Cleanup(set.Close)
	url, _, err := set.Open(target, newHold())
	require.NoError(t, err)
	return set, url
}

// application serves what a development server does, and returns its port.
func application(t *testing.T) int {
	listener, port := listenLocally(t)
	mux := http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Set-Cookie"] = []string{"app=1", CookiePrefix + "-ui=forged", "=" + CookiePrefix + "-ui=forged"}
		fmt.Fprint(w, r.Host, "|", r.RequestURI, "|", r.Header.Get("Cookie"), "|", r.Header.Get("Origin"), "|")
		_, _ = io.Copy(w, r.Body)
	})
	mux.Handle("/moved", http.RedirectHandler(fmt.Sprintf("http://localhost:%d/there?a=b", port), http.StatusFound))
	mux.HandleFunc("/socket", func(w http.ResponseWriter, r *http.Request) {
		if socket, err := new(websocket.Upgrader).Upgrade(w, r, nil); err == nil {
			echo := &messages{socket: socket}
			defer echo.Close()
			_, _ = io.Copy(echo, echo)
		}
	})
	mux.HandleFunc("/events", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, "data: a\n")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	server := &http.Server{Handler: mux}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return port
}

type answer struct {
	status int
	header http.Header
	body   string
}

func fetch(t *testing.T, url, body string, header ...string) answer {
	request, err := http.NewRequest(http.MethodPost, url, strings.NewReader(body))
	require.NoError(t, err)
	for i := 0; i < len(header); i += 2 {
		request.Header.Set(header[i], header[i+1])
	}
	request.Host = request.Header.Get("Host")
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	require.NoError(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return answer{response.StatusCode, response.Header, string(text)}
}

func dialSocket(url string, header http.Header) (*websocket.Conn, error) {
	socket, response, err := new(websocket.Dialer).Dial(strings.Replace(url, "http", "ws", 1), header)
	if response != nil {
		_ = response.Body.Close()
	}
	return socket, err
}

func TestHTTP(t *testing.T) {
	_, url := open(t, Target{Port: application(t), Dial: throughGuest(t)})
	got := fetch(t, url+"/a%2Fb?x=1;y", "sent", "Cookie", CookiePrefix+"-ui=secret; app=1")
	assert.Equal(t, strings.TrimPrefix(url, "http://")+"|/a%2Fb?x=1;y|app=1||sent", got.body)
	assert.Equal(t, []string{"app=1"}, got.header["Set-Cookie"])
	assert.Equal(t, "/there?a=b", fetch(t, url+"/moved", "").header.Get("Location"))
	assert.Equal(t, http.StatusForbidden, fetch(t, url, "", "Host", "rebound.example").status)
	assert.Equal(t, http.StatusForbidden, fetch(t, url, "", "Origin", "https://other.example").status)
}

func TestStreamsPassAndEndWithThePreview(t *testing.T) {
	port := application(t)
	set, url := open(t, Target{Sandbox: "a", Port: port, Dial: throughGuest(t)})
	socket, err := dialSocket(url+"/socket", nil)
	require.NoError(t, err)
	defer socket.Close()
	require.NoError(t, socket.WriteMessage(websocket.BinaryMessage, []byte("ping")))
	_, echoed, err := socket.ReadMessage()
	require.NoError(t, err)
	assert.Equal(t, "ping", string(echoed))

	events, err := http.Get(url + "/events")
	require.NoError(t, err)
	defer events.Body.Close()
	lines := bufio.NewReader(events.Body)
	line, err := lines.ReadString('\n')
	require.NoError(t, err)
	assert.Equal(t, "data: a\n", line)

	set.CloseSandbox("a")
	_, _, err = socket.ReadMessage()
	require.Error(t, err)
	_, err = lines.ReadByte()
	require.Error(t, err)
}

func TestTCPWithHalfClose(t *testing.T) {
	listener, port := listenLocally(t)
	go func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			n, _ := io.Copy(io.Discard, conn)
			fmt.Fprint(conn, n)
		}
	}()
	_, url := open(t, Target{Port: port, Protocol: TCP, Dial: throughGuest(t)})
	require.Regexp(t, `^tcp://127\.0\.0\.1:\d+$`, url)
	conn, err := net.Dial("tcp", strings.TrimPrefix(url, "tcp://"))
	require.NoError(t, err)
	defer conn.Close()
	_, err = conn.Write(make([]byte, 3<<20))
	require.NoError(t, err)
	require.NoError(t, conn.(*net.TCPConn).CloseWrite())
	reply, err := io.ReadAll(conn)
	require.NoError(t, err)
	assert.Equal(t, strconv.Itoa(3<<20), string(reply))
}

func TestAddresses(t *testing.T) {
	target := Target{Sandbox: "a", Port: freePort(t), Dial: refuse}
	set, url := open(t, target)
	assert.NotEqual(t, fmt.Sprintf("http://127.0.0.1:%d", target.Port), url)
	again, _, err := set.Open(target, newHold())
	require.NoError(t, err)
	assert.Equal(t, url, again)
	down := fetch(t, url, "")
	assert.Equal(t, answer{http.StatusBadGateway, down.header, "nothing answers\n"}, down)

	asked := target
	_, asked.HostPort = listenLocally(t)
	_, _, err = set.Open(asked, newHold())
	require.ErrorIs(t, err, errs.Conflict)
	assert.Equal(t, http.StatusBadGateway, fetch(t, url, "").status, "a refusal leaves the preview open")
	asked.HostPort = target.Port
	hold := newHold()
	moved, ended, err := set.Open(asked, hold)
	require.NoError(t, err)
	assert.Equal(t, fmt.Sprintf("http://127.0.0.1:%d", target.Port), moved)
	_, again = open(t, target)
	assert.Equal(t, url, again, "the port was given up, and is the same next time")

	require.NoError(t, hold.Close())
	<-ended
	_, again = open(t, asked)
	assert.Equal(t, moved, again)

	set.Close()
	_, _, err = set.Open(target, newHold())
	require.ErrorIs(t, err, errs.Unavailable)
	for _, bad := range []Target{{}, {Port: 70000}, {Port: 80, HostPort: -1}, {Port: 80, Protocol: "udp"}} {
		_, _, err = new(Set).Open(bad, newHold())
		require.ErrorIs(t, err, errs.InvalidArgument)
		_, err = Handler(bad)
		require.ErrorIs(t, err, errs.InvalidArgument)
	}
}

func TestHandlerUnderAnotherName(t *testing.T) {
	port := application(t)
	handler, err := Handler(Target{Port: port, Dial: throughGuest(t)})
	require.NoError(t, err)
	server := httptest.NewServer(handler)
	defer server.Close()
	got := fetch(t, server.URL, "", "Host", "p.team.example", "Origin", "https://p.team.example")
	assert.Equal(t, fmt.Sprintf("localhost:%d|/||http://localhost:%[1]d|", port), got.body)
}

func TestRefusal(t *testing.T) {
	const crossSite = "Sec-Fetch-Site=cross-site "
	for description, allowed := range map[string]bool{
		"Host=127.0.0.1:80": true, "Host=LOCALHOST": true, "Host=[::1]:80": true, "Host=app.localhost:3000": true,
		"Host=rebound.example": false, "Host=localhost.example": false, "Host=127.0.0.1.example": false, "Host=0.0.0.0": false,
		"Origin=http://localhost:3000": true, "Origin=null": false, "Origin=http://localhost@other.example": false,
		crossSite + "Sec-Fetch-Dest=document":                               true,
		crossSite + "Sec-Fetch-Dest=script":                                 false,
		crossSite + "Sec-Fetch-Dest=iframe Referer=https://other.example/":  false,
		crossSite + "Sec-Fetch-Dest=image Referer=http://localhost:3000/ab": true,
	} {
		request := httptest.NewRequest(http.MethodGet, "http://localhost/", nil)
		for field := range strings.FieldsSeq(description) {
			name, value, _ := strings.Cut(field, "=")
			if request.Header.Set(name, value); name == "Host" {
				request.Host = value
			}
		}
		assert.Equal(t, allowed, refusal(request) == "", description)
	}
}
