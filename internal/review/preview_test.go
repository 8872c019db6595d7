package review_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service/preview"
)

// The test of previews in a browser is in this package because the browser is.
func TestAPreviewHasCookiesOfItsOwnInABrowser(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("/page", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Set-Cookie", "app="+r.URL.Query().Get("as"))
		fmt.Fprint(w, `<!DOCTYPE html><h1>the page</h1><script>
			fetch("/cookies").then(r => r.text()).then(text => window.fetched = text);
			new WebSocket("ws://" + location.host + "/socket").onmessage = e => window.heard = e.data;
		</script>`)
	})
	mux.HandleFunc("/cookies", func(w http.ResponseWriter, r *http.Request) { fmt.Fprintf(w, "[%s]", r.Header.Get("Cookie")) })
	mux.HandleFunc("/socket", func(w http.ResponseWriter, r *http.Request) {
		// As in many servers, the upgrader refuses an Origin that is not the Host.
		if socket, err := new(websocket.Upgrader).Upgrade(w, r, nil); assert.NoError(t, err) {
			defer socket.Close()
			assert.NoError(t, socket.WriteMessage(websocket.TextMessage, []byte(r.Header.Get("Cookie"))))
		}
	})
	app := httptest.NewServer(mux)
	t.Cleanup(app.Close)
	set := new(preview.Set)
	t.Cleanup(set.Close)
	hold, _ := io.Pipe()
	url, _, err := set.Open(preview.Target{Sandbox: "a", Port: 3000, Dial: func(ctx context.Context, _ int) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", app.Listener.Addr().String())
	}}, hold)
	require.NoError(t, err)

	b := startBrowser(t)
	b.open(app.URL + "/page?as=user")
	assert.Equal(t, "app=user", b.await("window.heard"))
	b.open(url + "/cookies")
	b.await("location.pathname == '/cookies'")
	b.see("body", "[]")

	b.open(url + "/page?as=sandbox#part")
	b.see("h1", "the page")
	assert.Regexp(t, `^http://sandbox-\w+\.localhost:\d+/page\?as=sandbox#part$`, b.eval("location"))
	assert.Equal(t, "[app=sandbox]", b.await("window.fetched"))
	assert.Equal(t, "app=sandbox", b.await("window.heard"))

	b.open(app.URL + "/cookies")
	b.see("body", "[app=user]")
	assert.Empty(t, b.problems.String())
}
