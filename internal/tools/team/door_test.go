package team

import (
	"bufio"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"io"
	"math/big"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/tools"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

func TestOnlyALiveTokenPasses(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *deployment) {
		ann, bob := d.token("ann"), d.token("bob")
		one, two := d.replica(Options{}), d.replica(Options{})
		ofTheBridge := strings.TrimSpace(one.as(bob).Sh(`echo "${SANDBOX_MCP_BRIDGE_TOKEN:-none}" | sed 's/./& /g'`))
		for _, wrong := range []string{"", "wrong", ann[:len(ann)-1], ann[:20] + bob[20:], strings.ReplaceAll(ofTheBridge, " ", "")} {
			refused := one.list(wrong)
			require.Equal(t, http.StatusUnauthorized, refused.status, wrong)
			require.Contains(t, refused.header.Get("WWW-Authenticate"), "Bearer")
		}
		require.Equal(t, http.StatusUnauthorized, one.get(one.url).status)
		require.Equal(t, http.StatusOK, two.list(ann).status)

		listen := `{"jsonrpc":"2.0","id":1,"method":"subscriptions/listen","params":{"notifications":{"resourceSubscriptions":["sandbox://events"]},` + modernMeta + `}}`
		stream := two.open(http.MethodPost, two.url, listen, modernHeaders(ann, "subscriptions/listen")...)
		defer stream.Body.Close()
		require.Equal(t, http.StatusOK, stream.StatusCode)

		listed := d.Run("token", "list")
		require.Contains(t, listed, "ann")
		require.NotContains(t, listed, ann)
		d.Run("token", "revoke", "--user", "ann")
		for _, r := range []*replica{one, two} {
			require.Equal(t, http.StatusUnauthorized, r.list(ann).status)
			require.Equal(t, http.StatusOK, r.list(bob).status)
		}
		_, err := io.ReadAll(stream.Body)
		require.NoError(t, err, "the open stream ends too")
	})
}

func TestHostAndOrigin(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	ann, r := d.token("ann"), d.replica(Options{PublicURLs: []string{"https://MCP.example.com:443/mcp"}})
	for _, c := range []struct {
		header, value string
		status        int
	}{
		{"Host", "mcp.example.com", 200}, {"Host", "localhost:1", 200}, {"Host", "[::1]:1", 200},
		{"Host", "other.example", 403}, {"Host", "mcp.example.com.other.example", 403}, {"Host", "a.localhost", 403},
		{"Origin", "https://mcp.example.com", 200}, {"Origin", r.at(""), 200},
		{"Origin", "http://mcp.example.com", 403}, {"Origin", "http://127.0.0.1:1", 403}, {"Origin", "null", 403}, {"Origin", "", 403},
	} {
		assert.Equal(t, c.status, r.list(ann, c.header, c.value).status, c)
	}
	require.Equal(t, http.StatusOK, r.get(r.at(healthPath), "Host", "other.example").status)
	require.Equal(t, http.StatusNotFound, r.get(r.at(metricsPath)).status, "others reach this address")
	require.Equal(t, http.StatusMethodNotAllowed, r.send(http.MethodPut, r.url, "", "Authorization", "bearer "+ann).status)
}

func TestBodySize(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	d := embedded(t)
	ann, r := d.token("ann"), d.replica(Options{})
	content := strings.Repeat("x", 5<<20)
	r.as(ann).Call("write", e2e.Args{"path": "large", "content": content})

	over := strings.Repeat(" ", tools.MaxRequest+1)
	refused := r.send(http.MethodPost, r.url, over, modernHeaders(ann, "tools/list")...)
	require.Equal(t, http.StatusRequestEntityTooLarge, refused.status)
	require.Contains(t, refused.body, "limit_exceeded: the request is over the limit of 16")

	chunked, err := http.NewRequest(http.MethodPost, r.url, io.MultiReader(strings.NewReader(over)))
	require.NoError(t, err)
	chunked.Header.Set("Authorization", "Bearer "+ann)
	response, err := balance(t, r).Do(chunked)
	require.NoError(t, err)
	defer response.Body.Close()
	require.Equal(t, http.StatusRequestEntityTooLarge, response.StatusCode)
}

func TestAStrangersBodyIsNotAwaited(t *testing.T) {
	t.Parallel()
	conn, err := net.Dial("tcp", embedded(t).replica(Options{}).host())
	require.NoError(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, "POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n{")
	require.NoError(t, err)
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	require.NoError(t, err)
	defer response.Body.Close()
	require.Equal(t, http.StatusUnauthorized, response.StatusCode)
	require.True(t, response.Close)
}

func TestRateIsForEachUser(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	first, second, bob := d.token("ann"), d.token("ann"), d.token("bob")
	r := d.replica(Options{Rate: 0.001, Burst: 2})
	require.Equal(t, []int{200, 200}, []int{r.list(first).status, r.list(second).status})
	refused := r.list(second)
	require.Equal(t, http.StatusTooManyRequests, refused.status)
	require.Contains(t, refused.body, "limit_exceeded")
	require.NotEmpty(t, refused.header.Get("Retry-After"))
	require.Equal(t, http.StatusOK, r.list(bob).status)
}

func writeCertificate(t *testing.T, certFile, keyFile string, modified time.Time) *x509.CertPool {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{{127, 0, 0, 1}}}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	encoded := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})
	require.NoError(t, os.WriteFile(certFile, encoded, 0o600))
	require.NoError(t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o644))
	require.NoError(t, os.Chtimes(certFile, modified, modified))
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(encoded)
	return roots
}

func TestTLSFollowsItsFiles(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	cert, key := filepath.Join(d.Root, "cert.pem"), filepath.Join(d.Root, "key.pem")
	old := writeCertificate(t, cert, key, time.Unix(1e9, 0))
	r := d.replica(Options{TLSCert: cert, TLSKey: key})
	reach := func(roots *x509.CertPool) error {
		client := http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}}
		response, err := client.Get(r.at(healthPath))
		if err == nil {
			require.Equal(t, http.StatusOK, response.StatusCode)
			response.Body.Close()
		}
		return err
	}
	require.NoError(t, reach(old))
	renewed := writeCertificate(t, cert, key, time.Unix(2e9, 0))
	require.Error(t, reach(old))
	require.NoError(t, os.WriteFile(key, nil, 0o600))
	require.NoError(t, reach(renewed), "half a renewal changes nothing")
}

func TestWhatTheServerRefusesToStartWith(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	writeCertificate(t, d.Path("cert.pem"), d.Path("key.pem"), time.Now())
	const serve = "serve --http 127.0.0.1:0 "
	for _, c := range []struct{ yaml, words, says string }{
		{"", "serve --http 8080", "HOST:PORT"},
		{"", "serve --http=", "HOST:PORT"},
		{"", "serve --rate 5", "--http"},
		{"", "serve --http :0", "--plain-http"},
		{"", serve + "--user ann", "tokens"},
		{"", serve + "--rate 0", "above zero"},
		{"", serve + "--tls-cert cert.pem", "both"},
		{"workspace: {source: {path: .}}", serve + "--tls-cert cert.pem --tls-key key.pem", "move it out"},
		{"", serve + "--tls-cert cert.pem --tls-key absent.pem", "PEM"},
		{"", serve + "--public-url example.com", "--public-url"},
		{"", serve + "--preview-url https://preview.example.com", "wildcard"},
		{"", serve + "--preview-url https://*.example.com --public-url https://mcp.example.com", "of their own"},
		{"provider: local", serve, "--allow-unisolated"},
		{"pools: [{name: a}, {name: b, provider: local}]", serve, "--allow-unisolated"},
		{"workspace: {strategy: none}", serve + "--allow-unisolated", "copy_on_write"},
		{"", "token create", "--user"},
		{"", "token revoke", "nothing is named"},
		{"", "token revoke --user nobody", "no token matches"},
		{"", "ls --user=", "no user"},
		{"", "ls --org acme", "no user"},
	} {
		d.configure(c.yaml)
		exit := d.Try(strings.Fields(c.words)...)
		assert.NotZero(t, exit.Code, c.words)
		assert.Contains(t, exit.Stderr, c.says, c.words)
	}
}

func TestAnEditCannotEndIsolationInSilence(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	ann, strict, lax := d.token("ann"), d.replica(Options{}), d.replica(Options{AllowUnisolated: true})
	d.configure("provider: local\n" + e2e.OpenPolicy)
	d.Await("the edit is read", func() bool { return strict.list(ann).status == http.StatusServiceUnavailable })
	require.Equal(t, http.StatusServiceUnavailable, strict.get(strict.at(readyPath)).status)
	require.Contains(t, strict.log.String(), "--allow-unisolated")
	require.Contains(t, lax.as(ann).Exec("true").Text, "No isolation")
}

func TestMetricsAndLogs(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	ann, r := d.token("ann", "--org", "acme"), d.replica(Options{Metrics: "127.0.0.1:0"})
	c := r.as(ann)
	c.Sh("echo hush-hush")
	c.Try("read", e2e.Args{"path": "hush-hush"})
	r.list(ann + "x")
	require.Equal(t, http.StatusNotFound, r.get(r.at(metricsPath)).status)

	operator := &replica{t: t, url: r.metrics}
	require.Equal(t, http.StatusNotFound, operator.list(ann).status, "no MCP without TLS and checks")
	var page string
	d.Await("it is ready", func() bool { // A probe fails if the store is slow.
		page = operator.get(r.metrics).body
		return strings.Contains(page, "sandbox_mcp_ready 1\n")
	})
	for _, line := range []string{
		`sandbox_mcp_http_requests_total{route="mcp",code="401"} 1`,
		`sandbox_mcp_tool_calls_total{tool="exec",outcome="ok"} 1`,
		`sandbox_mcp_tool_calls_total{tool="read",outcome="not_found"} 1`,
		`sandbox_mcp_tool_duration_seconds_bucket{tool="exec",le="+Inf"} 1`,
	} {
		require.Contains(t, page, line+"\n")
	}
	for line := range strings.Lines(page) {
		require.Regexp(t, `^(# (HELP|TYPE) \w+ .+|\w+(\{(\w+="[^"]*",?)+\})? [0-9.]+)\n$`, line)
	}
	require.NotContains(t, page, "acme")

	log := r.log.String()
	for line := range strings.Lines(log) {
		require.True(t, json.Valid([]byte(line)), line)
	}
	require.Contains(t, log, `"user":"ann","org":"acme"`)
	require.NotContains(t, log, ann[len(ann)-20:])
	require.NotContains(t, log, "hush-hush")
}
