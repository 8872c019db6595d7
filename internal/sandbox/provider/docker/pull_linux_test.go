package docker

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/docker/docker/api/types/registry"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

// serveRegistry serves one image, private:test, to one user, on the engine's own loopback.
func serveRegistry(t *testing.T, p *Provider) (domain string) {
	files := layer(t, append(shellItems(t, p), fileItem("unique", providertest.NewID()))...)
	digest := func(content []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(content)) }
	config := fmt.Appendf(nil, `{"architecture":%q,"os":"linux","rootfs":{"type":"layers","diff_ids":[%q]}}`, runtime.GOARCH, digest(files))
	const kind = "application/vnd.docker.distribution.manifest.v2+json"
	manifest := fmt.Appendf(nil, `{"schemaVersion":2,"mediaType":%q,
		"config":{"mediaType":"application/vnd.docker.container.image.v1+json","size":%d,"digest":%q},
		"layers":[{"mediaType":"application/vnd.docker.image.rootfs.diff.tar.gzip","size":%d,"digest":%q}]}`,
		kind, len(config), digest(config), len(files), digest(files))
	content := map[string][]byte{"v2": {}, "test": manifest, digest(manifest): manifest, digest(config): config, digest(files): files}

	server := &httptest.Server{Listener: listenBesideEngine(t), Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, found := content[path.Base(r.URL.Path)]
		if user, password, _ := r.BasicAuth(); user != "me" || password != "pass:word" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		} else if !found {
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(http.StatusNotFound)
			_, _ = w.Write([]byte(`{"errors":[{"code":"MANIFEST_UNKNOWN","message":"manifest unknown"}]}`))
		} else {
			w.Header().Set("Content-Type", kind)
			w.Header().Set("Content-Length", fmt.Sprint(len(body)))
			_, _ = w.Write(body)
		}
	})}}
	server.Start()
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func listenBesideEngine(t *testing.T) net.Listener {
	testenv.NeedRoot(t)
	root, err := testenv.ModuleRoot()
	require.NoError(t, err)
	folder := filepath.Dir(strings.TrimPrefix(testenv.NeedEnv(t, "DOCKER_HOST"), "unix://"))
	if present(filepath.Join(folder, "ns.pid")) == "" {
		testenv.Missing(t, "DOCKER_HOST is not an engine of .ci/dockerd.sh")
	}
	name, err := exec.Command(filepath.Join(root, ".ci/dockerd.sh"), "netns", folder).Output()
	require.NoError(t, err)
	namespace, err := os.Open(strings.TrimSpace(string(name)))
	require.NoError(t, err)
	defer namespace.Close()
	var listener net.Listener
	var moved errgroup.Group
	moved.Go(func() (err error) {
		runtime.LockOSThread() // For good, so that the thread ends with the goroutine.
		if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
			listener, err = net.Listen("tcp", "127.0.0.1:0")
		}
		return err
	})
	require.NoError(t, moved.Wait())
	return listener
}

func TestPull(t *testing.T) {
	t.Parallel()
	anonymous, spec := open(t, Options{Getenv: withConfig(t, `{"credsStore":"absent"}`)}), newSpec()
	domain := serveRegistry(t, anonymous)
	p := open(t, Options{Getenv: withConfig(t, fmt.Sprintf(`{"auths":{%q:{"auth":%q}}}`, domain, base64.StdEncoding.EncodeToString([]byte("me:pass:word"))))})

	spec.Image = domain + "/private:absent"
	err := p.Create(t.Context(), spec)
	require.ErrorIs(t, err, errs.Unavailable)
	require.ErrorContains(t, err, spec.Image)
	require.ErrorContains(t, err, "manifest unknown")

	spec.Image = domain + "/private:test"
	err = anonymous.Create(t.Context(), spec)
	require.ErrorContains(t, err, "docker login "+domain)
	require.ErrorContains(t, err, "docker-credential-absent")
	assertNothingLeft(t, p, spec.ID)

	var done, total int64
	spec.Progress = func(step string, d, all int64) {
		if step == "pulling "+spec.Image {
			done, total = d, all
		}
	}
	removeImageAtEnd(t, p, spec.Image)
	providertest.Start(t, p, spec).Sh("test -e /unique")
	assert.Positive(t, total)
	assert.Equal(t, total, done)
}

func TestAPullThatFailsHalfWay(t *testing.T) {
	var last [2]int64
	err := followPull(strings.NewReader(`{"id":"a","status":"Downloading","progressDetail":{"current":1,"total":10}}
		{"id":"b","status":"Downloading","progressDetail":{"current":2,"total":20}} {"id":"a","status":"Download complete"}
		{"id":"a","status":"Extracting","progressDetail":{"current":1,"total":10}}
		{"id":"c","status":"Extracting","progressDetail":{"current":1,"total":100}} {"error":"no space left"}`),
		func(done, total int64) { last = [2]int64{done, total} })
	require.EqualError(t, err, "no space left")
	assert.Equal(t, [2]int64{112, 130}, last)
	require.EqualError(t, followPull(strings.NewReader(`{"errorDetail":{"message":"denied"}}`), nil), "denied")
}

func TestLogin(t *testing.T) {
	hubDomain, hubServer := hub()
	onPath(t, "docker-credential-test", `case $(cat) in
		helped.test) echo '{"Username":"me","Secret":"pw"}' ;;
		https://index.*/v1/) echo '{"Username":"<token>","Secret":"id"}' ;;
		locked.test) echo 'the keychain is locked'; exit 1 ;;
		*) echo 'credentials not found in native keychain'; exit 1 ;; esac`)
	getenv := withConfig(t, `{"credsStore":"test","credHelpers":{"file.test":"","other.test":"","bad.test":""},
		"auths":{"https://file.test/v1/":{"auth":"YTpi"},"bad.test":{"auth":"!"}}}`)
	for domain, want := range map[string]registry.AuthConfig{
		"helped.test": {ServerAddress: "helped.test", Username: "me", Password: "pw"},
		hubDomain:     {ServerAddress: hubServer, IdentityToken: "id"},
		"file.test":   {ServerAddress: "file.test", Username: "a", Password: "b"},
		"other.test":  {},
		"public.test": {},
	} {
		got, err := login(t.Context(), domain, getenv)
		require.NoError(t, err)
		assert.Equal(t, want, got, domain)
	}
	for domain, words := range map[string]string{"locked.test": "is locked", "bad.test": "base64"} {
		_, err := login(t.Context(), domain, getenv)
		require.ErrorContains(t, err, words)
	}
}
