package egress

import (
	"archive/tar"
	"archive/zip"
	"compress/gzip"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

// A client runs real programs with nothing but a sandbox's proxy variables. Its servers have a name
// that only the proxy can resolve, so whatever arrives went through it.
type client struct {
	t      *testing.T
	world  *world
	folder string
	env    []string
	urls   []string // the same server over http and https
}

func newClient(t *testing.T, handler http.Handler) *client {
	t.Parallel()
	c := &client{t: t, world: newWorld(t), folder: t.TempDir()}
	plain, secure := httptest.NewServer(handler), httptest.NewTLSServer(handler)
	t.Cleanup(plain.Close)
	t.Cleanup(secure.Close)
	const name = "registry.example.com" // which httptest's certificate covers
	c.urls = []string{"http://" + c.world.host(name, plain.Listener.Addr()), "https://" + c.world.host(name, secure.Listener.Addr())}
	authority := filepath.Join(c.folder, "ca.pem")
	writeFile(t, authority, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw})))
	c.env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + c.folder}
	for _, variable := range []string{"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "npm_config_cafile"} {
		c.env = append(c.env, variable+"="+authority)
	}
	for variable, value := range Env(int(netip.MustParseAddrPort(c.world.serve()).Port()), nil) {
		c.env = append(c.env, variable+"="+value)
	}
	return c
}

func writeFile(t *testing.T, path, text string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o755))
}

func (c *client) try(program string, args ...string) (string, error) {
	cmd := exec.CommandContext(c.t.Context(), testenv.NeedProgram(c.t, program), args...)
	cmd.Dir, cmd.Env = c.folder, c.env
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func (c *client) run(program string, args ...string) string {
	out, err := c.try(program, args...)
	require.NoError(c.t, err, out)
	return out
}

func TestCurl(t *testing.T) {
	c := newClient(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, len(rest(r.Body))) }))
	writeFile(t, c.folder+"/upload", string(make([]byte, 3<<20)))
	for _, url := range c.urls {
		assert.Equal(t, "3145728", c.run("curl", "-fsS", "-T", "upload", url))
	}
	assert.Contains(t, c.run("curl", "-sS", "http://other.test/"), "other.test:80: run approve")
	out, err := c.try("curl", "-sS", "https://other.test/")
	require.Error(t, err)
	assert.Contains(t, out, "403")
}

func TestGit(t *testing.T) {
	served := t.TempDir()
	c := newClient(t, &cgi.Handler{
		Path: testenv.NeedProgram(t, "git"), Args: []string{"http-backend"},
		Env: []string{"GIT_PROJECT_ROOT=" + served, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=me"},
	})
	c.run("git", "init", "--bare", "-b", "main", served+"/r.git")
	for i, url := range c.urls {
		clone := fmt.Sprint("clone", i)
		c.run("git", "clone", url+"/r.git", clone)
		c.run("git", "-C", clone, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "--allow-empty", "-m", url)
		c.run("git", "-C", clone, "push", "origin", "HEAD:main")
	}
	assert.Equal(t, "2\n", c.run("git", "-C", served+"/r.git", "rev-list", "--count", "main"))
}

func TestNpm(t *testing.T) {
	testenv.Slow(t)
	const manifest = `{"name": "left", "version": "1.0.0"}`
	mux := http.NewServeMux()
	mux.HandleFunc("/left", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"name": "left", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
			{"name": "left", "version": "1.0.0", "dist": {"tarball": "https://%s/left.tgz"}}}}`, r.Host)
	})
	mux.HandleFunc("/left.tgz", func(w http.ResponseWriter, _ *http.Request) {
		packed := gzip.NewWriter(w)
		defer packed.Close()
		archive := tar.NewWriter(packed)
		defer archive.Close()
		assert.NoError(t, archive.WriteHeader(&tar.Header{Name: "package/package.json", Mode: 0o644, Size: int64(len(manifest))}))
		fmt.Fprint(archive, manifest)
	})
	c := newClient(t, mux)
	writeFile(t, c.folder+"/package.json", "{}")
	c.run("npm", "install", "--registry", c.urls[1], "--fetch-retries=0", "--no-audit", "--no-fund", "--no-update-notifier", "left")
	assert.FileExists(t, c.folder+"/node_modules/left/package.json")
}

func TestGo(t *testing.T) {
	const module = "example.com/left"
	c := newClient(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch filepath.Ext(r.URL.Path) {
		case ".info":
			fmt.Fprint(w, `{"Version": "v1.0.0"}`)
		case ".mod":
			fmt.Fprintln(w, "module", module)
		default:
			archive := zip.NewWriter(w)
			defer archive.Close()
			_, err := archive.Create(module + "@v1.0.0/left.go")
			assert.NoError(t, err)
		}
	}))
	// Telemetry would start a process that outlives the test's folder.
	c.run("go", "telemetry", "off")
	for i, url := range c.urls {
		cache := fmt.Sprint(c.folder, "/cache", i)
		c.env = append(c.env, "GOPROXY="+url, "GOSUMDB=off", "GOFLAGS=-modcacherw", "GOTOOLCHAIN=local", "GOMODCACHE="+cache)
		c.run("go", "mod", "download", module+"@v1.0.0")
		assert.FileExists(t, cache+"/"+module+"@v1.0.0/left.go")
	}
}
