package bridge_test

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/bridge"
	"sandbox-mcp/internal/bridge/ngrok/ngroktest"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/e2e"
)

const ping = `{"jsonrpc":"2.0","id":1,"method":"ping"}`

func (h *host) ping(token string, headers ...string) int {
	return h.send(http.MethodPost, h.Access.URL, ping, append(headers, "Authorization", "Bearer "+token)...).status
}

func TestTheEndpoint(t *testing.T) {
	t.Parallel()
	h := start(t, allowAll)
	good, base := h.Access.Token, strings.TrimSuffix(h.Access.URL, "/mcp")
	other, err := bridge.Open(t.Context(), h.svc, service.Caller{}, bridge.RemoteOptions{})
	require.NoError(t, err)
	for _, token := range []string{"", "wrong", h.Access.RefreshToken, other.Access.Token} {
		assert.Equal(t, http.StatusUnauthorized, h.ping(token))
	}
	require.NoError(t, other.Close(t.Context()))
	assert.Equal(t, http.StatusOK, h.ping(good))
	assert.Equal(t, http.StatusOK, h.ping(good, "Origin", base))
	for _, origin := range []string{"https://site.example", "null", "http://127.0.0.1:1"} {
		assert.Equal(t, http.StatusForbidden, h.ping(good, "Origin", origin))
	}
	assert.Equal(t, http.StatusForbidden, h.ping(good, "Host", "site.example"))
	assert.Equal(t, http.StatusNotFound, h.send(http.MethodGet, base+"/other", "", "Authorization", "Bearer "+good).status)

	huge := h.send(http.MethodPost, h.Access.URL, strings.Repeat(" ", 16<<20+1), "Authorization", "Bearer "+good)
	assert.Equal(t, http.StatusRequestEntityTooLarge, huge.status)
	assert.Contains(t, huge.body, "limit_exceeded")

	_, err = bridge.Open(t.Context(), h.svc, service.Caller{}, bridge.RemoteOptions{Listen: strings.TrimPrefix(base, "http://")})
	require.ErrorIs(t, err, errs.Unavailable)
}

func TestRefresh(t *testing.T) {
	t.Parallel()
	h := start(t, allowAll)
	url := h.Access.RefreshURL
	assert.Equal(t, http.StatusMethodNotAllowed, h.send(http.MethodGet, url, "").status)
	assert.Equal(t, http.StatusUnauthorized, h.send(http.MethodPost, url, "", "Authorization", "Bearer "+h.Access.Token).status)
	for _, got := range []answer{
		h.send(http.MethodPost, url, "", "Authorization", "Bearer "+h.Access.RefreshToken),
		h.send(http.MethodPost, url, "grant_type=refresh_token&refresh_token="+h.Access.RefreshToken, "Content-Type", "application/x-www-form-urlencoded"),
	} {
		var fresh struct {
			Token string `json:"access_token"`
		}
		require.NoError(t, json.Unmarshal([]byte(got.body), &fresh))
		assert.Equal(t, http.StatusOK, h.ping(fresh.Token))
	}
}

func TestPublicURL(t *testing.T) {
	t.Parallel()
	h := start(t, "bridge: {public_url: 'https://tools.example/me/'}")
	require.Equal(t, "https://tools.example/me/mcp", h.Access.URL)
	for _, path := range []string{"/mcp", "/me/mcp"} {
		h.Access.URL = "http://" + h.Access.Listen + path
		assert.Equal(t, http.StatusOK, h.ping(h.Access.Token, "Host", "tools.example", "Origin", "https://tools.example"))
	}
}

func TestThroughNgrok(t *testing.T) {
	t.Parallel()
	cloud := ngroktest.Start(t)
	h := newHost(t, allowAll+"bridge: {tunnel: ngrok, "+cloud.Setting()+", tools: {"+sayTool+`, wait: {command: [sh, -c, "until test -e go; do sleep 0.01; done; echo done"]}}}`)
	cloud.Set(ngroktest.Faults{RefuseBind: true})
	_, err := bridge.Open(t.Context(), h.svc, service.Caller{}, bridge.RemoteOptions{NgrokToken: ngroktest.Token})
	require.ErrorIs(t, err, errs.Unavailable)

	cloud.Set(ngroktest.Faults{})
	h.open(bridge.RemoteOptions{NgrokToken: ngroktest.Token, KeepAlive: 50 * time.Millisecond}).web = cloud.Client()
	require.Equal(t, "https://"+ngroktest.Host+"/mcp", h.Access.URL)
	assert.Equal(t, http.StatusUnauthorized, h.ping(h.Access.RefreshToken))
	for _, revision := range []string{e2e.Legacy, e2e.Modern} {
		assert.Equal(t, "host says hi", h.connect("", e2e.ClientOptions{Revision: revision}).Call("say", e2e.Args{"text": "hi"}).Text)
	}
	cloud.Drop()
	eventually(t, func() bool { return h.ping(h.Access.Token) == http.StatusOK })

	response, err := h.web.Do(h.request(http.MethodPost, h.Access.URL, callBody("wait"), "Authorization", "Bearer "+h.Access.Token))
	require.NoError(t, err)
	defer response.Body.Close()
	assert.Equal(t, "text/event-stream", response.Header.Get("Content-Type"))
	events := bufio.NewReader(response.Body)
	first, err := events.ReadString('\n')
	require.NoError(t, err)
	assert.Equal(t, ": waiting\n", first)
	require.NoError(t, os.WriteFile(filepath.Join(h.project, "go"), nil, 0o600))
	rest, err := io.ReadAll(events)
	require.NoError(t, err)
	assert.Regexp(t, `\ndata: \{.*done.*\}\n\n$`, string(rest))

	require.NoError(t, h.Close(t.Context()))
	eventually(t, func() bool { sessions, online := cloud.State(); return sessions == 0 && !online })
}

func TestTheBridgeEndsWithItsTunnel(t *testing.T) {
	t.Parallel()
	cloud := ngroktest.Start(t)
	h := newHost(t, allowAll+"bridge: {"+cloud.Setting()+"}").open(bridge.RemoteOptions{Tunnel: true, NgrokToken: ngroktest.Token})
	require.NoError(t, cloud.Stop("over the quota"))
	<-h.Done()
	require.ErrorContains(t, h.Close(t.Context()), "over the quota")
}
