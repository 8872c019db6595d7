package testenv

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
)

// BinaryVariable names a binary for [Binary] to return, such as a coverage or race build.
const BinaryVariable = "SANDBOX_MCP_TEST_BINARY"

// Tests change HOME, TMPDIR and the working folder, and a build under those would start with a cold cache.
var (
	startEnviron   = os.Environ()
	startTemp      = os.TempDir()
	startFolder, _ = os.Getwd()
)

// Binary returns the path of a static sandbox-mcp that every user may run. The test processes of one
// checkout share one build.
func Binary(tb testing.TB) string {
	tb.Helper()
	path, err := BuildBinary()
	if err != nil {
		tb.Fatal(err)
	}
	return path
}

// BuildBinary is [Binary] for a TestMain.
func BuildBinary() (string, error) { return binary() }

var binary = sync.OnceValues(func() (string, error) {
	if path := os.Getenv(BinaryVariable); path != "" {
		return filepath.Abs(path)
	}
	root, err := ModuleRoot()
	if err != nil {
		return "", err
	}
	if err := dependOnSources(root); err != nil {
		return "", err
	}
	folder, err := lockBuildFolder(root)
	if err != nil {
		return "", err
	}
	defer folder.Close()

	// The go command leaves an output that is up to date alone.
	path := filepath.Join(folder.Name(), "sandbox-mcp")
	build := exec.Command("go", "build", "-buildvcs=false", "-o", path, "./cmd/sandbox-mcp") //nolint:noctx // Shared by all tests.
	build.Dir = root
	build.Env = append(startEnviron[:len(startEnviron):len(startEnviron)], "CGO_ENABLED=0", "PWD="+root)
	if out, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build sandbox-mcp: %w\n%s", err, out)
	}
	return path, errors.Join(os.Chmod(path, 0o755), folder.Chmod(0o755))
})

// ModuleRoot returns the folder that holds go.mod.
func ModuleRoot() (string, error) {
	for dir := startFolder; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf("no go.mod above %s; set %s", startFolder, BinaryVariable)
}

// dependOnSources looks at the binary's sources, so that `go test` drops a cached result when one changes.
func dependOnSources(root string) error {
	visit := func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && !strings.HasSuffix(path, "_test.go") {
			_, err = os.Lstat(path)
		}
		return err
	}
	return errors.Join(filepath.WalkDir(filepath.Join(root, "cmd"), visit), filepath.WalkDir(filepath.Join(root, "internal"), visit))
}

// lockBuildFolder opens this user's folder for builds of a checkout. Closing it releases the lock.
func lockBuildFolder(root string) (*os.File, error) {
	sum := sha256.Sum256([]byte(root))
	path := filepath.Join(startTemp, fmt.Sprintf("sandbox-mcp-test-%d-%x", os.Geteuid(), sum[:6]))
	if err := os.Mkdir(path, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	info, err := os.Lstat(path)
	if err != nil {
		return nil, err
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); !ok || !info.IsDir() || int(stat.Uid) != os.Geteuid() {
		return nil, fmt.Errorf("%s is not a folder of this user's; remove it", path)
	}
	folder, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(folder.Fd()), syscall.LOCK_EX); err != nil {
		return nil, errors.Join(err, folder.Close())
	}
	return folder, nil
}
