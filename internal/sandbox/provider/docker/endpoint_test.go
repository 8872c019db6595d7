package docker

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/docker/docker/api/types/system"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

func write(t *testing.T, path string, content []byte) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, content, 0o600))
}

// addContext returns the folder for the context's certificates.
func addContext(t *testing.T, folder, name, host string) string {
	digest := fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
	write(t, filepath.Join(folder, "contexts/meta", digest, "meta.json"), fmt.Appendf(nil, `{"Name":%q,"Endpoints":{"docker":{"Host":%q}}}`, name, host))
	return filepath.Join(folder, "contexts/tls", digest, "docker")
}

func TestLocate(t *testing.T) {
	folder := t.TempDir()
	write(t, folder+"/config.json", []byte(`{"currentContext":"current"}`))
	addContext(t, folder, "current", "unix:///current")
	addContext(t, folder, "named", "unix:///named")
	for _, c := range []struct{ address, env, want string }{
		{"", "", "unix:///current"},
		{"", "DOCKER_CONTEXT=named", "unix:///named"},
		{"", "DOCKER_CONTEXT=named DOCKER_HOST=host.test:1", "tcp://host.test:1"},
		{"named", "DOCKER_HOST=unix:///env", "unix:///named"},
		{"ssh://pool.test", "DOCKER_HOST=unix:///env", "ssh://pool.test"},
	} {
		found, err := locate(c.address, environment(append(strings.Fields(c.env), "DOCKER_CONFIG="+folder)...))
		require.NoError(t, err)
		assert.Equal(t, c.want, found.host)
	}

	for address, words := range map[string]string{"absent": "docker context ls", "ftp://host.test": "must start with", "ssh://me:hidden@host.test": "with a key"} {
		_, err := New(Options{Address: address, Getenv: environment("DOCKER_CONFIG=" + folder)})
		require.ErrorIs(t, err, errs.Unavailable)
		require.ErrorContains(t, err, words)
		assert.NotContains(t, err.Error(), "hidden")
	}
	_, err := locate("", withConfig(t, "{"))
	require.ErrorContains(t, err, "config.json")
}

func TestAnEngineThatIsDown(t *testing.T) {
	t.Parallel()
	socket, spec := filepath.Join(t.TempDir(), "s"), newSpec()
	p := open(t, Options{Address: "unix://" + socket})
	_, errConnect := p.Connect(t.Context(), spec)
	_, errList := p.List(t.Context())
	for _, err := range []error{p.Check(t.Context(), provider.Spec{}), p.Create(t.Context(), spec), errConnect, errList, p.Stop(t.Context(), spec.ID), p.Destroy(t.Context(), spec.ID)} {
		require.ErrorIs(t, err, errs.Unavailable)
		require.ErrorContains(t, err, socket)
	}

	frozen, err := net.Listen("unix", socket)
	require.NoError(t, err)
	defer frozen.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorContains(t, p.Check(ctx, provider.Spec{}), "does not answer")
}

// serveTLS puts the engine behind a port that wants a client's certificate, and writes the client's files.
func serveTLS(t *testing.T) (host string, writeFiles func(folder string)) {
	socket := strings.TrimPrefix(testenv.NeedEnv(t, "DOCKER_HOST"), "unix://")
	proxy := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", "engine" },
		Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
			return net.Dial("unix", socket)
		}},
	}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Else an early answer closes the request's body under the proxy, which then drops the answer.
		_ = http.NewResponseController(w).EnableFullDuplex()
		proxy.ServeHTTP(w, r)
	}))
	server.TLS, server.Config.ErrorLog = &tls.Config{ClientAuth: tls.RequireAnyClientCert}, log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	key, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	require.NoError(t, err)
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	return "tcp://" + server.Listener.Addr().String(), func(folder string) {
		write(t, folder+"/ca.pem", certificate)
		write(t, folder+"/cert.pem", certificate)
		write(t, folder+"/key.pem", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
	}
}

func TestTLS(t *testing.T) {
	t.Parallel()
	host, writeFiles := serveTLS(t)
	folder, spec := t.TempDir(), newSpec()
	options := Options{Address: host, Getenv: environment("DOCKER_TLS_VERIFY=1", "DOCKER_CONFIG="+folder)}
	require.ErrorContains(t, open(t, options).Check(t.Context(), provider.Spec{}), "certificate", "an unknown server is refused")
	writeFiles(folder)
	p := open(t, options)
	assert.Equal(t, "far\n", providertest.Start(t, p, spec).Sh("echo far"))

	writeFiles(addContext(t, folder, "remote", host))
	require.NoError(t, open(t, Options{Address: "remote", Getenv: environment("DOCKER_CONFIG=" + folder)}).Check(t.Context(), provider.Spec{}))

	spec = newSpec()
	spec.Bind = folder
	require.ErrorContains(t, p.Create(t.Context(), spec), "cannot see this machine's folders")
}

// A script stands in for ssh, and runs the far side's command here.
func TestSSH(t *testing.T) {
	testenv.NeedProgram(t, "docker")
	socket := strings.TrimPrefix(testenv.NeedEnv(t, "DOCKER_HOST"), "unix://")
	onPath(t, "ssh", `case "$*" in *" -l me -p 2222 -- far.test "*) ;; *) echo 'Permission denied (publickey).' >&2; exit 255 ;; esac
		while [ "$1" != far.test ]; do shift; done; shift; DOCKER_CONFIG=`+t.TempDir()+` exec sh -c "exec $*"`)
	assert.Equal(t, "far\n", providertest.Start(t, open(t, Options{Address: "ssh://me@far.test:2222" + socket}), newSpec()).Sh("echo far"))
	require.ErrorContains(t, open(t, Options{Address: "ssh://other@far.test"}).Check(t.Context(), provider.Spec{}), "publickey")
}

func TestALimitThatCannotBeEnforced(t *testing.T) {
	limits, err := limitsFor(provider.Resources{}, &system.Info{})
	require.NoError(t, err)
	assert.Zero(t, limits)
	_, err = limitsFor(provider.Resources{Memory: 1, CPUs: 1, PIDs: 1}, &system.Info{})
	require.ErrorContains(t, err, "resources.memory or resources.cpus or resources.pids")
	limits, err = limitsFor(provider.Resources{CPUs: 64}, &system.Info{CPUCfsQuota: true, NCPU: 2})
	require.NoError(t, err)
	assert.EqualValues(t, 2*provider.CPUPeriod, limits.CPUQuota)
}

func TestPodmanHasQuotasThatItDoesNotReport(t *testing.T) {
	limits, err := limitsFor(provider.Resources{CPUs: 1}, &system.Info{CgroupVersion: "2", NCPU: 2})
	require.NoError(t, err)
	assert.EqualValues(t, provider.CPUPeriod, limits.CPUQuota)
	require.ErrorContains(t, checkWarnings([]string{"Your kernel does not support CPU CFS scheduler. CPU period/quota discarded."}), "resources.cpus")
}
