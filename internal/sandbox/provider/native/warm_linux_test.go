package native

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/test/testenv"
)

// A warmBuild has a real tool fill its cache on the host, from a mirror on the loopback that only the user's
// settings name. The same build must then work in a sandbox, which has no network.
type warmBuild struct {
	*machine
	mirror string
	files  sync.Map // contents by path
}

func newBuild(t *testing.T, probe string) *warmBuild {
	t.Parallel()
	b := &warmBuild{machine: newMachine(t)}
	b.setenv("PATH=" + os.Getenv("PATH"))
	if home, _, ok := strings.Cut(os.Getenv("PATH"), "/.cargo/bin"); ok {
		b.setenv("RUSTUP_HOME=" + home[strings.LastIndex(home, ":")+1:] + "/.rustup")
	}
	if output, err := b.command(probe).CombinedOutput(); err != nil && os.Geteuid() == 0 {
		testenv.Missing(t, "%s: %s", probe, output)
	} else if err != nil {
		t.Skipf("this user cannot run %s", probe)
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		content, ok := b.files.Load(r.URL.Path)
		if !ok {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Cache-Control", "max-age=86400")
		_, _ = w.Write(content.([]byte))
	}))
	t.Cleanup(server.Close)
	b.mirror = server.URL
	return b
}

func (b *warmBuild) command(line string) *exec.Cmd {
	cmd := exec.CommandContext(b.tb.Context(), "/bin/sh", "-ec", line)
	cmd.Dir, cmd.Env = b.project, b.options.Environ
	return cmd
}

func (b *warmBuild) onHost(line string) []byte {
	var stderr bytes.Buffer
	cmd := b.command(line)
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	require.NoError(b.tb, err, "%s\n%s", line, &stderr)
	return output
}

func (b *warmBuild) inside(line string) string {
	provider := b.provider()
	providertest.Create(b.tb, provider, b.spec)
	workspace, _ := provider.Folders(b.spec.ID)
	b.onHost("cp -a . '" + workspace + "'")
	return providertest.Connect(b.tb, provider, b.spec).Sh(line)
}

func (b *warmBuild) zip(files map[string]string) []byte {
	var archive bytes.Buffer
	writer := zip.NewWriter(&archive)
	for name, content := range files {
		file, err := writer.Create(name)
		require.NoError(b.tb, err)
		_, _ = file.Write([]byte(content))
	}
	require.NoError(b.tb, writer.Close())
	return archive.Bytes()
}

func (b *warmBuild) tarball(folder string, files map[string]string) []byte {
	for name, content := range files {
		b.put(filepath.Join(b.top, folder, name), content)
	}
	return b.onHost("tar -C '" + b.top + "' -cz " + folder)
}

// The package imports no standard one, which an empty cache would have to compile.
func TestWarmGo(t *testing.T) {
	b := newBuild(t, "go telemetry off") // Any other command would leave a process that writes to the home folder.
	b.put(".config/go/env", "GOPROXY="+b.mirror+"\nGOSUMDB=off\nGOFLAGS=-mod=mod\n")
	b.files.Store("/example.com/dep/@v/v1.0.0.info", []byte(`{"Version": "v1.0.0"}`))
	b.files.Store("/example.com/dep/@v/v1.0.0.mod", []byte("module example.com/dep\n"))
	b.files.Store("/example.com/dep/@v/v1.0.0.zip", b.zip(map[string]string{"example.com/dep@v1.0.0/dep.go": "package dep\nconst N = 1\n"}))
	b.put(b.project+"/go.mod", "module demo\ngo 1.22\nrequire example.com/dep v1.0.0\n")
	b.put(b.project+"/demo.go", "package demo\nimport \"example.com/dep\"\nconst N = dep.N\n")
	b.onHost("go build .")
	assert.Equal(t, "demo\n", b.inside("go telemetry off; go build -v . 2>&1 && echo 'const M = 2' >> demo.go && go build -v . 2>&1"), "only the edit is compiled")
}

func TestWarmNPM(t *testing.T) {
	testenv.Slow(t)
	b := newBuild(t, "command -v npm && node --version")
	b.put(".npmrc", "registry="+b.mirror+"\naudit=false\nupdate-notifier=false\n")
	tarball := b.tarball("package", map[string]string{"package.json": `{"name": "dep", "version": "1.0.0"}`, "index.js": "console.log('warm')"})
	b.files.Store("/dep.tgz", tarball)
	sum := sha512.Sum512(tarball)
	b.files.Store("/dep", fmt.Appendf(nil, `{"name": "dep", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": "dep", "version": "1.0.0",
		"dist": {"tarball": "%s/dep.tgz", "integrity": "sha512-%s"}}}}`, b.mirror, base64.StdEncoding.EncodeToString(sum[:])))
	b.put(b.project+"/package.json", `{"dependencies": {"dep": "1"}}`)
	b.onHost("npm install; rm -r node_modules package-lock.json")
	assert.Equal(t, "warm\n", b.inside(`npm install --offline >&2 && node -e 'require("dep")'`))
}

func TestWarmPython(t *testing.T) {
	testenv.Slow(t)
	b := newBuild(t, "python3 -c 'import pip, venv'")
	// pip caches plain HTTP only from a trusted host.
	b.put(".config/pip/pip.conf", "[global]\ntrusted-host = 127.0.0.1\ndisable-pip-version-check = true\nno-index = true\n")
	b.files.Store("/dep-1.0-py3-none-any.whl", b.zip(map[string]string{
		"dep.py":                     "print('warm')",
		"dep-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: dep\nVersion: 1.0\n",
		"dep-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		"dep-1.0.dist-info/RECORD":   "",
	}))
	install := "python3 -m pip install -q --target lib " + b.mirror + "/dep-1.0-py3-none-any.whl"
	b.onHost("python3 -m venv --without-pip .venv; " + install + "; rm -r lib")
	assert.Equal(t, "warm\n", b.inside(install+" && PYTHONPATH=lib .venv/bin/python -c 'import dep'"))
}

func TestWarmCargo(t *testing.T) {
	testenv.Slow(t)
	b := newBuild(t, "cargo --version")
	b.put(".cargo/config.toml", "[source.crates-io]\nreplace-with = 'mirror'\n[source.mirror]\nregistry = 'sparse+"+b.mirror+"/'\n")
	crate := b.tarball("dep-1.0.0", map[string]string{"Cargo.toml": "[package]\nname = 'dep'\nversion = '1.0.0'\n", "src/lib.rs": `pub const WORD: &str = "warm";`})
	b.files.Store("/config.json", []byte(`{"dl": "`+b.mirror+`/files"}`))
	b.files.Store("/files/dep/1.0.0/download", crate)
	b.files.Store("/3/d/dep", fmt.Appendf(nil, `{"name": "dep", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "%x"}`, sha256.Sum256(crate)))
	b.put(b.project+"/Cargo.toml", "[package]\nname = 'demo'\nversion = '0.1.0'\nedition = '2021'\n[dependencies]\ndep = '1'\n")
	b.put(b.project+"/src/main.rs", `fn main() { println!("{}", dep::WORD) }`)
	b.onHost("cargo fetch")
	assert.Equal(t, "warm\n", b.inside("cargo run -q --offline"))
}
