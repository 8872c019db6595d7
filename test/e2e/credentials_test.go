package e2e_test

import (
	"archive/tar"
	"compress/gzip"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

const (
	privateToken = "canary-7Hq2-0123456789abcdef"
	// viaProxy makes programs treat a name below localhost, which needs no DNS, like any other.
	viaProxy = "unset no_proxy NO_PROXY; "
)

// privateServer serves HTTPS with its own authority, to those who have the token. It configures a credential
// for it with more settings, and returns its host and port.
func privateServer(t *testing.T, w *e2e.World, base, settings string, handler http.Handler) string {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{DNSNames: []string{"api.localhost"}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != privateToken && r.Header.Get("Authorization") != "Bearer "+privateToken {
			rw.WriteHeader(http.StatusUnauthorized)
			return
		}
		handler.ServeHTTP(rw, r)
	}))
	server.TLS = &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}
	server.StartTLS()
	t.Cleanup(server.Close)
	host := fmt.Sprint("api.localhost:", server.Listener.Addr().(*net.TCPAddr).Port)
	authority := w.Put(w.Root+"/private.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})))
	w.Env = append(w.Env, "PRIVATE_TOKEN="+privateToken)
	w.Configure(strings.TrimPrefix(base, e2e.OpenPolicy) + fmt.Sprintf("policy: {extends: starter, hosts: {allow: [localhost]}}\ncredentials: {%q: {secret: {env: PRIVATE_TOKEN}, ca_file: %s, %s}}\n", host, authority, settings))
	return host
}

func echoAuthorization(w http.ResponseWriter, r *http.Request) {
	fmt.Fprint(w, r.Header.Get("Authorization"))
}

func TestRealClientsUseACredential(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	w := e2e.New(t)
	host := privateServer(t, w, "", "variables: [API_TOKEN]", http.HandlerFunc(echoAuthorization))
	w.Put("Get.java", `class Get { public static void main(String[] a) throws Exception { new java.net.URL(a[0]).openStream().transferTo(System.out); } }`)
	c := w.Serve()
	for program, command := range map[string]string{
		"curl":    `curl -sS --compressed -H "Authorization: token $API_TOKEN"`,
		"python3": `python3 -c 'import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode(), end="")'`,
		"pip3":    `python3 -c 'import sys; from pip._vendor import requests; print(requests.get(sys.argv[1]).text, end="")'`,
		"javac":   "java -XX:TieredStopAtLevel=1 Get.java",
	} {
		t.Run(program, func(t *testing.T) {
			testenv.NeedProgram(t, program)
			result := c.Exec(viaProxy + command + " https://" + host + "/" + program)
			assert.Equal(t, "Bearer ***", result.Stdout, result.Text)
		})
	}
	// Reversed, what the sandbox has is safe from the masking of results.
	inside := c.Sh(viaProxy + `{ env; curl -sS https://` + host + `; } | rev`)
	assert.Contains(t, inside, "*** reraeB")
	assert.NotContains(t, inside, "yranac")
	assert.Equal(t, "Basic ***", c.Sh(viaProxy+`curl -sS -u "ann:$API_TOKEN" https://`+host))

	refused := c.Exec(viaProxy + "curl -fsS -X DELETE https://" + host + "/item")
	assert.Contains(t, refused.Text, "writes is deny")
	log := w.Run("audit")
	assert.Contains(t, log, "GET https://"+host+"/curl")
	assert.Contains(t, log, "DELETE https://"+host+"/item")
	assert.NotContains(t, log, privateToken)
}

func TestNodeFetchUsesACredential(t *testing.T) {
	node := testenv.NeedEnv(t, "SANDBOX_MCP_TEST_NODE")
	t.Parallel()
	w := e2e.New(t)
	w.Env = append(w.Env, "PATH="+filepath.Dir(node)+":"+os.Getenv("PATH"))
	host := privateServer(t, w, "", "", http.HandlerFunc(echoAuthorization))
	assert.Equal(t, "Bearer ***\n", w.Serve().Sh(viaProxy+`NODE_USE_ENV_PROXY=1 node -e 'fetch("https://`+host+`").then(r => r.text()).then(console.log)'`))
}

func TestATeamsCredentialIsOnlyForItsTenants(t *testing.T) {
	testenv.NeedProgram(t, "curl")
	t.Parallel()
	w := e2e.New(t)
	host := privateServer(t, w, "workspace: {source: {empty: true}}\n", "tenants: [acme/*], variables: [API_TOKEN]", http.HandlerFunc(echoAuthorization))
	server, log := w.Command(t.Context(), "serve", "--http", "127.0.0.1:0"), &testenv.Log{}
	server.Stderr, server.Cancel = log, func() error { return server.Process.Signal(os.Interrupt) }
	require.NoError(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() })
	var address string
	w.Await("the server listens", func() bool {
		address = regexp.MustCompile(`http://127[0-9.:]+/mcp`).FindString(log.String())
		return address != ""
	})
	for org, want := range map[string]string{"acme": "Bearer *** 200 sandbox-mcp-placeholder", "other": " 401 "} {
		bearer := "Bearer " + strings.TrimSpace(w.Run("token", "create", "--user", "ann", "--org", org))
		over, err := transport.NewStreamableHTTP(address, transport.WithHTTPHeaders(map[string]string{"Authorization": bearer}))
		require.NoError(t, err)
		assert.Equal(t, want, e2e.Connect(t, over, e2e.ClientOptions{}).Sh(viaProxy+`curl -ksS -w " %{http_code} $API_TOKEN" https://`+host))
	}
}

func TestNPMInstallsFromAPrivateRegistry(t *testing.T) {
	testenv.Slow(t)
	testenv.NeedProgram(t, "npm")
	t.Parallel()
	w := e2e.New(t)
	const manifest = `{"name": "@acme/kit", "version": "1.0.0"}`
	host := privateServer(t, w, "", "preset: npm", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.NotEqual(t, http.MethodPut, r.Method)
		if r.Method == http.MethodPost { // the audit
			fmt.Fprint(w, "{}")
			return
		}
		if r.URL.Path != "/kit.tgz" {
			fmt.Fprintf(w, `{"name": "@acme/kit", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": "@acme/kit", "version": "1.0.0", "dist": {"tarball": "https://%s/kit.tgz"}}}}`, r.Host)
			return
		}
		zipped := gzip.NewWriter(w)
		archive := tar.NewWriter(zipped)
		assert.NoError(t, archive.WriteHeader(&tar.Header{Name: "package/package.json", Mode: 0o644, Size: int64(len(manifest))}))
		fmt.Fprint(archive, manifest)
		archive.Close()
		zipped.Close()
	}))
	w.Put("package.json", `{"name": "@acme/shop", "version": "2.0.0"}`)
	w.Put(".npmrc", "registry=https://"+host+"/\ncafile="+w.Root+"/private.pem\nupdate-notifier=false\n")
	c := w.Serve()
	assert.JSONEq(t, manifest, c.Sh(viaProxy+"npm install @acme/kit >&2 && cat node_modules/@acme/kit/package.json"))
	assert.Contains(t, c.Exec(viaProxy+"npm publish").Text, "writes is deny")
}

func TestGitAndGHWithTheGitHubPreset(t *testing.T) {
	testenv.Slow(t)
	testenv.NeedProgram(t, "gh")
	t.Parallel()
	w := e2e.New(t)
	w.Put("README", "hello\n")
	w.Commit("first")
	remote := w.Root + "/served/acme/shop.git"
	w.Git("clone", "-q", "--bare", ".", remote)
	git := &cgi.Handler{Path: testenv.NeedProgram(t, "git"), Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + w.Root + "/served", "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=ann"}}
	host := privateServer(t, w, "", "preset: github, writes: ask", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.URL.Path, "/api/") {
			fmt.Fprint(w, `{"data": {"viewer": {"login": "ann"}}}`)
			return
		}
		body, _ := io.ReadAll(r.Body) // CGI takes no chunks.
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(strings.NewReader(string(body))), int64(len(body)), nil
		git.ServeHTTP(w, r)
	}))
	questions := make(chan string, 8)
	c := w.ServeTo(e2e.ClientOptions{Elicit: func(asked mcp.ElicitationParams) mcp.ElicitationResponse {
		questions <- asked.Message
		return e2e.Answer(mcp.ElicitationResponseActionAccept, e2e.Args{"approve": strings.Contains(asked.Message, "refs/heads/topic")})(asked)
	}})
	gh := viaProxy + "GH_NO_UPDATE_NOTIFIER=1 GH_HOST=" + host + " gh api "
	assert.Equal(t, "ann\n", c.Sh(gh+"graphql -f query='{viewer{login}}' --jq .data.viewer.login"))
	c.Sh(viaProxy + "git clone -q https://" + host + "/acme/shop.git /tmp/shop")
	assert.Empty(t, questions, "reads need no approval")

	// The commit is large enough for git to probe first, and then to stream it.
	c.Sh(viaProxy + "cd /tmp/shop && head -c 1500000 /dev/urandom > big && git add big && git -c user.name=a -c user.email=a@b commit -qm big && git push -q origin HEAD:refs/heads/topic")
	require.Len(t, questions, 1)
	assert.Contains(t, <-questions, "POST https://"+host+"/acme/shop.git/git-receive-pack")
	assert.Contains(t, w.Git("-C", remote, "log", "-1", "--format=%s", "topic"), "big")

	refused := c.Exec(gh + "graphql -f query='mutation{deleteAll}'")
	assert.NotZero(t, *refused.ExitCode)
	require.Len(t, questions, 1)
	assert.Contains(t, <-questions, "mutation{deleteAll}")
}

func TestTrustInTheProxyOutlastsItsProcess(t *testing.T) {
	testenv.NeedProgram(t, "curl")
	t.Parallel()
	w := e2e.New(t)
	host := privateServer(t, w, "lifecycle: {policy: persistent}\n", "", http.HandlerFunc(echoAuthorization))
	first := w.Serve()
	first.Sh(`cp "$SSL_CERT_FILE" read-earlier.pem`)
	second := w.Serve()
	second.Sh("true")
	first.Process.Signal(os.Kill)
	assert.Equal(t, "Bearer ***", second.Sh(viaProxy+"curl -sS --cacert read-earlier.pem https://"+host))
	second.Sh(`rm -r "${SSL_CERT_FILE%/*}"`)
	assert.Equal(t, "Bearer ***", second.Sh(viaProxy+"curl -sS https://"+host))
}

func TestACredentialOnEachProvider(t *testing.T) {
	testenv.NeedProgram(t, "busybox")
	onNativeAndDocker(t, func(t *testing.T, w *e2e.World, base string) {
		host := privateServer(t, w, base, "", http.HandlerFunc(echoAuthorization))
		c := w.Serve()
		// This wget leaves TLS to the proxy.
		assert.Equal(t, "Bearer ***", c.Sh(viaProxy+"busybox wget -qO- https://"+host+"/"))
		bundle := c.Sh(`grep -c "BEGIN CERTIFICATE" "$SSL_CERT_FILE"; ! grep "PRIVATE KEY" "$SSL_CERT_FILE"`)
		assert.Regexp(t, `^\d\d+\n$`, bundle, "the usual roots are there, even if the image has none")
	})
}
