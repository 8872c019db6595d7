package bridge_test

import (
	"bufio"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/store/audit"
)

// routed returns a host whose route "model" leads to /v1 of a handler, and the route's URL.
func routed(t *testing.T, query string, handler http.HandlerFunc) (*host, string) {
	model := httptest.NewServer(handler)
	t.Cleanup(model.Close)
	h := start(t, fmt.Sprintf(`bridge: {routes: {model: {url: "%s/v1%s", headers: {x-api-key: {env: TEST_KEY}, x-version: "2023"}}}}`, model.URL, query))
	return h, h.Access.Routes["model"]
}

func TestARouteSwapsTheKey(t *testing.T) {
	t.Parallel()
	h, url := routed(t, "?plan=a", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		assert.Equal(t, []string{secret}, r.Header.Values("X-Api-Key"))
		w.WriteHeader(http.StatusTeapot)
		fmt.Fprint(w, r.Method, " ", r.RequestURI, " ", string(body), " ", r.Header.Get("X-Version"), r.Header.Get("Authorization"), r.Header.Get("X-Mine"), r.Header.Get("Referer"))
	})
	got := h.send(http.MethodPut, url+"/a%2Fb/c..d?plan=b&q=1", "hi", "X-Api-Key", "made-up", "Authorization", "Bearer made-up", "X-Mine", "!", "Referer", url)
	assert.Equal(t, http.StatusTeapot, got.status)
	assert.Equal(t, "PUT /v1/a%2Fb/c..d?plan=a&q=1 hi 2023!", got.body)
	assert.Equal(t, "GET /v1?plan=a  2023", h.send(http.MethodGet, url, "").body)
	assert.Len(t, h.audit(audit.Decision), 2)
}

func TestARouteLeadsNowhereElse(t *testing.T) {
	t.Parallel()
	var reached atomic.Int32
	h, url := routed(t, "", func(w http.ResponseWriter, r *http.Request) {
		reached.Add(1)
		http.Redirect(w, r, "/elsewhere", http.StatusFound)
	})
	for _, path := range []string{"/..", "/a/../../b", "/%2e%2E/b", "/..%2fb", "/%252e%252e/b", "/..%5cb", "/..;x/b", "/%252525252525252e"} {
		assert.Equal(t, http.StatusBadRequest, h.send(http.MethodGet, url+path, "").status, path)
	}
	assert.Equal(t, http.StatusBadRequest, h.send(http.MethodTrace, url, "").status)
	assert.Equal(t, http.StatusNotFound, h.send(http.MethodGet, url+"s", "").status)
	assert.Equal(t, http.StatusForbidden, h.send(http.MethodGet, url, "", "Origin", "https://site.example").status)
	base, _, _ := strings.Cut(url, "/route/")
	assert.Equal(t, http.StatusUnauthorized, h.send(http.MethodGet, base+"/route/"+h.Access.Token+"/model", "").status)
	assert.Zero(t, reached.Load())
	assert.Equal(t, http.StatusFound, h.send(http.MethodGet, url, "").status)
	assert.EqualValues(t, 1, reached.Load())
}

func TestARouteNeverEchoesItsSecret(t *testing.T) {
	t.Parallel()
	h, url := routed(t, "", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Echo", secret)
		w.Header().Set("Set-Cookie", "session=1")
		switch r.URL.Path {
		case "/v1/gzip":
			w.Header().Set("Content-Encoding", "gzip")
			packed := gzip.NewWriter(w)
			fmt.Fprint(packed, "bad key "+secret+" made")
			_ = packed.Close()
		case "/v1/br":
			w.Header().Set("Content-Encoding", "br")
			fmt.Fprint(w, secret)
		case "/v1/broken":
			panic(http.ErrAbortHandler)
		default:
			fmt.Fprint(w, "bad key "+secret+" made")
		}
	})
	for _, path := range []string{"/plain", "/gzip"} {
		got := h.send(http.MethodGet, url+path, "", "Accept-Encoding", "gzip, br")
		assert.Equal(t, "bad key *** made", got.body)
		assert.Equal(t, "***", got.header.Get("X-Echo"))
		assert.Empty(t, got.header.Get("Set-Cookie"))
	}
	for _, path := range []string{"/br", "/broken"} {
		got := h.send(http.MethodGet, url+path, "")
		assert.Equal(t, http.StatusBadGateway, got.status)
		assert.NotContains(t, fmt.Sprint(got), secret)
	}
}

func TestARouteStreams(t *testing.T) {
	t.Parallel()
	seen := make(chan struct{})
	h, url := routed(t, "", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "first\n"+secret[:9])
		_ = http.NewResponseController(w).Flush()
		<-seen
		fmt.Fprint(w, secret[9:])
	})
	response, err := h.web.Do(h.request(http.MethodPost, url, "{}"))
	require.NoError(t, err)
	defer response.Body.Close()
	body := bufio.NewReader(response.Body)
	first, _ := body.ReadString('\n')
	close(seen)
	rest, err := io.ReadAll(body)
	require.NoError(t, err)
	assert.Equal(t, "first\n***", first+string(rest))
}

func TestARouteWithoutItsSecretIsNotWorthARetry(t *testing.T) {
	t.Parallel()
	model := httptest.NewServer(http.NotFoundHandler())
	defer model.Close()
	h := start(t, fmt.Sprintf("bridge: {routes: {model: {url: %q, headers: {x-api-key: {env: TEST_UNSET_KEY}}}}}", model.URL))
	got := h.send(http.MethodPost, h.Access.Routes["model"], "{}")
	assert.Equal(t, http.StatusFailedDependency, got.status)
	assert.Contains(t, got.body, "TEST_UNSET_KEY")
}
