package credentials

import (
	"bufio"
	"compress/gzip"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http/httpproxy"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/config/secrets"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/egress"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/support/errs"
)

const token = "tok/3xQ9-canary-0123456789"

// A world is the real proxy behind a company's, which leads every name to one server with a private authority.
type world struct {
	*Sandbox
	t      *testing.T
	dir    string
	loaded *config.Loaded
	proxy  string
	client *http.Client

	mu      sync.Mutex
	arrived []*http.Request
	actions []gate.Action
}

type noDNS struct{}

func (noDNS) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return nil, errors.New("no such host")
}

// newWorld takes the entries of credentials, in which SECRET stands for the token and the server's authority.
func newWorld(t *testing.T, entries string, handler http.HandlerFunc) *world {
	t.Parallel()
	w := &world{t: t, dir: t.TempDir()}
	origin, private := w.startOrigin(handler)
	w.put("ca.pem", string(private))
	entries = strings.ReplaceAll(entries, "SECRET", "ca_file: "+w.dir+"/ca.pem, secret: "+token)
	w.put("config.yaml", "policy: {default: allow}\ncredentials: {"+strings.ReplaceAll(entries, "DIR", w.dir)+"}")
	var err error
	w.loaded, err = config.Load(config.Places{Project: w.dir, Home: w.dir, StateDir: w.dir + "/state", ConfigFile: w.dir + "/config.yaml"})
	require.NoError(t, err)
	opened, err := store.Open(t.Context(), store.Options{Dir: w.dir + "/state"})
	require.NoError(t, err)
	t.Cleanup(func() { opened.Close() })
	w.Sandbox = &Sandbox{
		Keeper: NewKeeper(t.Context(), opened.Records(), &secrets.List{}), Use: w.use,
		Config: func() (*config.Loaded, error) { return w.loaded, nil },
	}

	proxy := egress.New(egress.Options{
		Policy:   func(context.Context) (*policy.Policy, error) { return w.loaded.Policy, nil },
		Judge:    func(context.Context, egress.Request) error { return nil },
		StateDir: w.dir, Resolver: noDNS{}, Upstream: &httpproxy.Config{HTTPSProxy: startUpstream(t, origin)}, Intercept: w.Intercept,
	})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var serving sync.WaitGroup
	serving.Go(func() { assert.NoError(t, proxy.Serve(t.Context(), listener)) })
	t.Cleanup(serving.Wait)

	ours, _, err := w.Inside(t.Context(), w.loaded)
	require.NoError(t, err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(append(ours, private...))
	w.proxy = listener.Addr().String()
	w.client = &http.Client{Transport: &http.Transport{Proxy: http.ProxyURL(&url.URL{Scheme: "http", Host: w.proxy}), TLSClientConfig: &tls.Config{RootCAs: roots}}}
	return w
}

func (w *world) put(name, content string) {
	require.NoError(w.t, os.WriteFile(filepath.Join(w.dir, name), []byte(content), 0o600))
}

func (w *world) startOrigin(handler http.HandlerFunc) (address string, authorities []byte) {
	origin := httptest.NewUnstartedServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		w.mu.Lock()
		w.arrived = append(w.arrived, r)
		w.mu.Unlock()
		if handler != nil {
			handler(rw, r)
		} else {
			_, _ = io.Copy(io.Discard, r.Body)
		}
	}))
	origin.TLS, origin.Config.ErrorLog = &tls.Config{}, log.New(io.Discard, "", 0)
	for _, host := range []string{"api.test", "other.test", "github.com", "api.github.com"} {
		ca, err := newAuthority(host)
		require.NoError(w.t, err)
		certificate, err := ca.issue(host)
		require.NoError(w.t, err)
		origin.TLS.Certificates, authorities = append(origin.TLS.Certificates, *certificate), append(authorities, ca.pem()...)
	}
	origin.StartTLS()
	w.t.Cleanup(origin.Close)
	return origin.Listener.Addr().String(), authorities
}

func startUpstream(t *testing.T, origin string) string {
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		far, errDial := net.Dial("tcp", origin)
		near, _, err := http.NewResponseController(w).Hijack()
		if !assert.NoError(t, errors.Join(errDial, err)) {
			return
		}
		fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() {
			_, _ = io.Copy(far, near)
			far.Close()
		}()
		_, _ = io.Copy(near, far)
		near.Close()
	}))
	t.Cleanup(upstream.Close)
	return upstream.URL
}

func (w *world) use(_ context.Context, _ *config.Loaded, _ string, action gate.Action, run func() error) error {
	w.mu.Lock()
	w.actions = append(w.actions, action)
	w.mu.Unlock()
	if action.Verdict.Decision != policy.Allow {
		return errs.Denied.Errorf("%s", action.Verdict.Parts[0].Reason)
	}
	return run()
}

type answer struct {
	status int
	header http.Header
	body   string
}

// do takes "METHOD URL", and the names and values of headers.
func (w *world) do(line, body string, headers ...string) answer {
	w.t.Helper()
	method, address, _ := strings.Cut(line, " ")
	r, err := http.NewRequestWithContext(w.t.Context(), method, address, strings.NewReader(body))
	require.NoError(w.t, err)
	for i := 0; i < len(headers); i += 2 {
		r.Header.Add(headers[i], headers[i+1])
	}
	r.Host = r.Header.Get("Host")
	response, err := w.client.Do(r)
	require.NoError(w.t, err)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	require.NoError(w.t, err)
	return answer{response.StatusCode, response.Header, string(content)}
}

// seen returns a header of each request that has reached the server since the last call.
func (w *world) seen(header string) (values []string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, r := range w.arrived {
		values = append(values, r.Header.Get(header))
	}
	w.arrived = nil
	return values
}

func (w *world) lastAction() gate.Action {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.actions[len(w.actions)-1]
}

func basic(user, password string) string {
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(user+":"+password))
}

func TestTheValueGoesOnlyIntoItsHeaderForItsHostAndPort(t *testing.T) {
	w := newWorld(t, "api.test: {SECRET}, 'api.test:8443': {SECRET, header: X-Api-Key}, 'api.test:8444': {SECRET, user: ann}", func(w http.ResponseWriter, r *http.Request) {
		if to := r.URL.Query().Get("to"); to != "" {
			http.Redirect(w, r, to, http.StatusTemporaryRedirect)
		}
	})
	w.do("GET https://api.test/", "")
	w.do("GET https://API.test./", "", "Authorization", "token somebody-else's")
	w.do("GET https://api.test/", "", "Authorization", basic("bob", Placeholder))
	w.do("GET https://api.test:8444/", "", "Authorization", basic("bob", Placeholder))
	assert.Equal(t, []string{"Bearer " + token, "Bearer " + token, basic("bob", token), basic("ann", token)}, w.seen("Authorization"))
	w.do("GET https://api.test:8443/", "")
	assert.Equal(t, []string{token}, w.seen("X-Api-Key"))
	w.do("GET https://api.test/", "", "X-Note", Placeholder)
	assert.Equal(t, []string{Placeholder}, w.seen("X-Note"))

	for _, elsewhere := range []string{"https://other.test/", "https://api.test:9443/"} {
		w.do("GET https://api.test/?to="+elsewhere, "")
		assert.Equal(t, []string{"Bearer " + token, ""}, w.seen("Authorization"), elsewhere)
	}
}

func TestTheTunnelTheServerNameAndTheHostMustAgree(t *testing.T) {
	w := newWorld(t, "api.test: {SECRET}, other.test: {SECRET}", nil)
	for _, host := range []string{"other.test", "api.test:8443"} {
		assert.Equal(t, http.StatusMisdirectedRequest, w.do("GET https://api.test/", "", "Host", host).status)
	}
	for name, agrees := range map[string]bool{"api.test": true, "other.test": false, "": false} {
		conn, err := net.Dial("tcp", w.proxy)
		require.NoError(t, err)
		fmt.Fprint(conn, "CONNECT api.test:443 HTTP/1.1\r\nHost: api.test:443\r\n\r\n")
		_, err = bufio.NewReader(conn).ReadString('\n')
		require.NoError(t, err)
		err = tls.Client(conn, &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake()
		assert.Equal(t, agrees, err == nil, name)
		conn.Close()
	}
	assert.Empty(t, w.seen("Authorization"))
}

func TestAServerThatCannotBeVerifiedGetsNothing(t *testing.T) {
	w := newWorld(t, "api.test: {secret: "+token+"}, misnamed.test: {SECRET}", nil)
	for _, host := range []string{"api.test", "misnamed.test"} {
		got := w.do("GET https://"+host+"/", "")
		assert.Equal(t, http.StatusBadGateway, got.status)
		assert.Contains(t, got.body, "ca_file")
	}
	assert.Empty(t, w.seen("Authorization"))
}

func TestAnAuthorityVouchesForItsHostAlone(t *testing.T) {
	hosts := []string{"api.test", "other.test", "192.0.2.1", "192.0.2.2", "2001:db8::1"}
	for _, own := range hosts {
		ca, err := newAuthority(own)
		require.NoError(t, err)
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(ca.pem())
		for _, host := range hosts {
			issued, err := ca.issue(host)
			require.NoError(t, err)
			leaf, err := x509.ParseCertificate(issued.Certificate[0])
			require.NoError(t, err)
			_, err = leaf.Verify(x509.VerifyOptions{DNSName: host, Roots: roots})
			assert.Equal(t, host == own, err == nil, "%s for %s: %v", own, host, err)
		}
	}
}

func TestAnswersAreMasked(t *testing.T) {
	received := make(chan struct{})
	w := newWorld(t, "api.test: {SECRET, user: ann}", func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/gzip":
			w.Header().Set("Content-Encoding", "gzip")
			zipped := gzip.NewWriter(w)
			fmt.Fprint(zipped, "is "+token)
			zipped.Close()
		case "/brotli":
			w.Header().Set("Content-Encoding", "br")
			fmt.Fprint(w, token)
		case "/stream":
			fmt.Fprint(w, "first\n"+token[:9])
			w.(http.Flusher).Flush()
			<-received
			fmt.Fprint(w, token[9:])
		case "/range":
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader(token))
		default:
			w.Header().Set("X-Echo", r.Header.Get("Authorization"))
			w.Header().Set("Set-Cookie", "session=1")
			fmt.Fprint(w, token, " ", strings.ReplaceAll(token, "/", `\/`), " ", basic("somebody", token))
		}
	})
	echo := w.do("GET https://api.test/", "")
	assert.Regexp(t, `^\*\*\* \*\*\* Basic c29tZWJvZHk6\*\*\*.{0,4}$`, echo.body)
	assert.Equal(t, "Basic ***", echo.header.Get("X-Echo"))
	assert.Empty(t, echo.header.Get("Set-Cookie"))
	assert.Equal(t, "is ***", w.do("GET https://api.test/gzip", "", "Accept-Encoding", "br, gzip").body)
	assert.Equal(t, "***", w.do("GET https://api.test/range", "", "Range", "bytes=0-8").body)
	unreadable := w.do("GET https://api.test/brotli", "")
	assert.Equal(t, http.StatusBadGateway, unreadable.status)
	assert.NotContains(t, unreadable.body, token)

	response, err := w.client.Get("https://api.test/stream")
	require.NoError(t, err)
	defer response.Body.Close()
	stream := bufio.NewReader(response.Body)
	first, _ := stream.ReadString('\n')
	close(received)
	rest, _ := io.ReadAll(stream)
	assert.Equal(t, "first\n***", first+string(rest))
}

func TestOverridesDoNotGetRoundTheRules(t *testing.T) {
	w := newWorld(t, `api.test: {SECRET, rules: {allow: ["POST /items", "* /upload"]}}`, nil)
	const post, kind, form = "POST https://api.test/items", "Content-Type", "application/x-www-form-urlencoded"
	large := "a=" + strings.Repeat("x", maxHead)
	for i, refused := range []answer{
		w.do("DELETE https://api.test/items", ""),
		w.do("get https://api.test/items", ""),
		w.do("TRACE https://api.test/upload", ""),
		w.do("GET https://api.test/items", "", "X-HTTP-Method-Override", "DELETE"),
		w.do(post, "", "X_HTTP_Method", "DELETE"),
		w.do(post, "", "X-Original-URL", "/admin"),
		w.do(post+"?a=1;%5Fmethod=DELETE", ""),
		w.do(post+"/../admin", ""),
		w.do(post, "a=1&_method=DELETE", kind, form),
		w.do(post, "_method=DELETE"),
		w.do(post, large+"&_method=DELETE", kind, form),
		w.do(post, `{"a": "`+large+`", "_method": "DELETE"}`, kind, "application/json"),
		w.do(post, "unread", kind, "application/json", "Content-Encoding", "gzip"),
		w.do(post, `{"\u005fmethod": "DELETE"}`, kind, "application/json"),
		w.do(post, "--b\r\nContent-Disposition: form-data; name=\"_method\"\r\n\r\nDELETE\r\n--b--", kind, "multipart/form-data; boundary=b"),
	} {
		assert.Equal(t, http.StatusForbidden, refused.status, i)
	}
	assert.Empty(t, w.seen("Authorization"))
	assert.Equal(t, http.StatusOK, w.do(post, "method=card&payment_method=x", kind, form).status)
	assert.Equal(t, http.StatusOK, w.do(post, "--b\r\nContent-Disposition: form-data; name=\"payment_method\"\r\n\r\nx\r\n--b--", kind, "multipart/form-data; boundary=b").status)
	assert.Equal(t, http.StatusOK, w.do("POST https://api.test/upload", large, kind, form).status)
}

func TestTheGitHubPreset(t *testing.T) {
	w := newWorld(t, "github.com: {SECRET, preset: github, writes: ask}", nil)
	const graphQL, lfs = "POST https://api.github.com/graphql", "POST https://github.com/o/r.git/info/lfs/objects/batch"
	for _, c := range []struct {
		line, body string
		want       policy.Decision
	}{
		{"POST https://github.com/o/r.git/git-upload-pack", "", policy.Allow},
		{"GET https://api.github.com/user", "", policy.Allow},
		{graphQL, `{"query": "query { viewer { login } }", "variables": {"q": "mutation"}}`, policy.Allow},
		{lfs, `{"operation": "download"}`, policy.Allow},
		{lfs, `{"operation": "upload"}`, policy.Ask},
		{"POST https://github.com/o/r.git/git-receive-pack", "00", policy.Ask},
		{"POST https://api.github.com/o/r/git-upload-pack", "", policy.Ask},
		{graphQL, `{"query": "\u006dutation { x }"}`, policy.Ask},
		{graphQL, `{"query": "mutation { x }", "query": "{ x }"}`, policy.Ask},
		{graphQL, `[{"query": "{ x }"}]`, policy.Ask},
		{graphQL + "?query=mutation", `{"query": "{ x }"}`, policy.Ask},
	} {
		w.do(c.line, c.body, "Content-Type", "application/json")
		assert.Equal(t, c.want, w.lastAction().Verdict.Decision, "%s %s", c.line, c.body)
	}
	git := basic("x-access-token", token)
	assert.Equal(t, []string{git, "Bearer " + token, "Bearer " + token, git}, w.seen("Authorization"))

	w.do("POST https://api.github.com/repos/o/r/issues", "one")
	first := w.lastAction()
	w.do("POST https://api.github.com/repos/o/r/issues", "two")
	assert.Contains(t, first.Detail, "one")
	assert.NotEqual(t, first.Digest, w.lastAction().Digest, "an approval is for one body")
}

func TestACommandIsCachedAndRunAgainAfterA401(t *testing.T) {
	w := newWorld(t, `api.test: {ca_file: DIR/ca.pem, writes: allow, command: [sh, -c, "echo >> runs; cat value"]}`, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+r.URL.Path[1:] {
			w.WriteHeader(http.StatusUnauthorized)
		}
		_, _ = io.Copy(w, r.Body)
	})
	runs := func() int {
		content, _ := os.ReadFile(w.dir + "/runs")
		return len(content)
	}
	w.put("value", "first-value\n")
	w.do("GET https://api.test/first-value", "")
	assert.Equal(t, http.StatusOK, w.do("GET https://api.test/first-value", "").status)
	assert.Equal(t, 1, runs())

	w.put("value", "second-value\n")
	repeated := w.do("POST https://api.test/second-value", "a body")
	assert.Equal(t, http.StatusOK, repeated.status)
	assert.Equal(t, "a body", repeated.body)
	assert.Equal(t, "*** ***", w.secrets.ForRecords(w.loaded).Mask("first-value second-value"))

	for range 3 {
		assert.Equal(t, http.StatusUnauthorized, w.do("GET https://api.test/never", "").status)
	}
	assert.Less(t, runs(), 5, "a server that goes on refusing does not have the command run each time")
}

func TestASecretThatCannotBeHad(t *testing.T) {
	w := newWorld(t, `api.test: {command: [sh, -c, "echo hidden; echo hidden >&2; exit 3"]}, other.test: {secret: {file: DIR/two}}`, nil)
	w.put("two", "hidden\nlines")
	for host, want := range map[string]string{"api.test": "exit status 3", "other.test": "more than one line"} {
		got := w.do("GET https://"+host+"/", "")
		assert.Equal(t, http.StatusBadGateway, got.status)
		assert.Contains(t, got.body, want)
		assert.NotContains(t, got.body, "hidden")
	}
	assert.Empty(t, w.seen("Authorization"))
}

func TestTenantsShareNeitherValuesNorAuthorities(t *testing.T) {
	w := newWorld(t, `api.test: {tenants: ["acme/*"], command: [sh, -c, "echo for-$SANDBOX_MCP_TENANT"]}`, nil)
	authorities := map[string]bool{}
	for _, tenant := range []string{"acme/ann", "acme/bob"} {
		box := &Sandbox{Keeper: w.Keeper, Tenant: tenant}
		value, err := box.value(w.loaded, w.loaded.Config.Credentials["api.test"], "")
		require.NoError(t, err)
		assert.Equal(t, "for-"+tenant, value)
		own, _, err := box.Inside(t.Context(), w.loaded)
		require.NoError(t, err)
		authorities[string(own)] = true
	}
	assert.Len(t, authorities, 2)

	outsider := &Sandbox{Keeper: w.Keeper, Tenant: "other/eve", Config: w.Config}
	none, err := outsider.Intercept(t.Context(), "api.test", 443, nil)
	require.NoError(t, err)
	assert.Nil(t, none)
}
