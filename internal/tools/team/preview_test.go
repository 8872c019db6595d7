package team

import (
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// echoServer answers with the request that it got.
const echoServer = `import http.server as h, socketserver as s
class Echo(h.BaseHTTPRequestHandler):
    def do_GET(r):
        body = r.rfile.read(int(r.headers.get("Content-Length", 0)))
        r.send_response(200); r.end_headers()
        r.wfile.write(f"echo {r.path}\n{r.headers}".encode() + body)
    do_POST = do_GET
server = s.ThreadingTCPServer(("127.0.0.1", 8000), Echo)
print("up", flush=True)
server.serve_forever()
`

func serveEcho(t *testing.T, d *deployment, c *e2e.Client) {
	testenv.NeedProgram(t, "python3")
	c.Call("write", e2e.Args{"path": "echo.py", "content": echoServer})
	process := c.Call("exec", e2e.Args{"command": "python3 echo.py", "background": true}).Process
	d.Await("it listens", func() bool { return c.Call("process", e2e.Args{"action": "output", "process": process}).Stdout != "" })
}

func TestAnyReplicaServesAPreviewToItsOwnerAlone(t *testing.T) {
	testenv.Slow(t)
	onEachStore(t, func(t *testing.T, d *deployment) {
		options := Options{PreviewURL: "http://*.preview.test"}
		ann, bob, one, two := d.token("ann"), d.token("bob"), d.replica(options), d.replica(options)
		c, port := one.as(ann), e2e.Args{"port": 8000}
		serveEcho(t, d, c)
		address := c.Call("preview", port).URL
		require.Equal(t, address, two.as(ann).Call("preview", port).URL)
		bare, key, _ := strings.Cut(address, "?")
		his, hisKey, _ := strings.Cut(one.as(bob).Call("preview", port).URL, "?")
		require.NotEqual(t, bare, his)

		require.Contains(t, two.get(bare+"mcp?b=%20&"+key+"&a").body, "echo /mcp?b=%20&a\n")
		entered := two.get(bare+"/other.example?"+key, "Sec-Fetch-Dest", "document")
		require.Equal(t, "/other.example", entered.header.Get("Location"))
		cookie, _, _ := strings.Cut(entered.header.Get("Set-Cookie"), ";")
		for _, headers := range [][]string{
			{"Cookie", cookie + "; app=1", "Origin", strings.TrimSuffix(bare, "/"), "Referer", address},
			{"Authorization", "Bearer " + ann},
		} {
			echoed := two.send(http.MethodPost, bare, "the body", headers...).body
			require.Contains(t, echoed, "the body")
			require.NotRegexp(t, "sandbox-mcp|Bearer", echoed)
		}
		require.Equal(t, http.StatusForbidden, two.get(bare, "Cookie", cookie, "Origin", strings.TrimSuffix(his, "/")).status)
		require.Equal(t, http.StatusForbidden, two.get(bare, "Cookie", cookie, "Sec-Fetch-Site", "same-site", "Sec-Fetch-Dest", "script").status)

		absent := two.get("http://absent.preview.test/")
		require.Equal(t, http.StatusUnauthorized, absent.status)
		for _, refused := range []answer{two.get(bare), two.get(bare + "?" + hisKey), two.get(bare, "Authorization", "Bearer "+bob)} {
			require.Equal(t, absent.body, refused.body)
		}
		require.Equal(t, http.StatusBadGateway, two.get(his+"?"+hisKey).status, "his port is not hers")
		require.NotContains(t, one.log.String()+two.log.String(), key[len(keyName)+1:])

		c.Try("preview", e2e.Args{"port": 8000, "host_port": 8000}).Refused(t, "invalid_argument", "host_port")
		c.Call("preview", e2e.Args{"port": 8000, "close": true})
		require.Equal(t, absent.body, two.get(address).body)
		require.Equal(t, http.StatusBadGateway, two.get(his+"?"+hisKey).status, "his stays open")
		require.Equal(t, address, c.Call("preview", port).URL)

		d.Run("rm", "--force", "--user", "ann")
		c.Sh("true")
		require.Equal(t, absent.body, two.get(address).body)
		d.Run("token", "revoke", "--user", "bob")
		require.Equal(t, absent.body, two.get(his+"?"+hisKey).body)
	})
}

func TestAPrivateServerGivesEachPreviewAPort(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	ann, r := d.token("ann"), d.replica(Options{DrainTimeout: e2e.Timeout})
	c := r.as(ann)
	serveEcho(t, d, c)
	address := c.Call("preview", e2e.Args{"port": 8000}).URL
	port := &replica{t: t, url: address}
	require.NotEqual(t, r.host(), port.host())
	require.Contains(t, port.get(address).body, "echo /\n")
	for _, path := range []string{"/", metricsPath} {
		require.Equal(t, http.StatusUnauthorized, port.get("http://"+port.host()+path).status)
	}

	tunnel, err := url.Parse(c.Call("preview", e2e.Args{"port": 8000, "protocol": "tcp"}).URL)
	require.NoError(t, err)
	require.NotEqual(t, port.host(), tunnel.Host)
	socket, response, err := (&websocket.Dialer{}).Dial(tunnel.String(), nil)
	require.NoError(t, err)
	defer response.Body.Close()
	defer socket.Close()
	require.NoError(t, socket.WriteMessage(websocket.BinaryMessage, []byte("GET / HTTP/1.0\r\n\r\n")))
	_, reply, err := socket.ReadMessage()
	require.NoError(t, err)
	require.Contains(t, string(reply), "200 OK")

	public := d.replica(Options{PublicURLs: []string{"https://mcp.example.com"}})
	public.as(ann).Try("preview", e2e.Args{"port": 8000}).Refused(t, "unavailable", "--preview-url")
}
