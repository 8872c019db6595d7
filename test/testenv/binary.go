package testenv

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
)

const (
	// binaryVariable names a static binary to use in place of a build, such as one that counts coverage.
	binaryVariable = "SANDBOX_MCP_TEST_BINARY"
	// raceBinaryVariable does the same for the build with the race detector.
	raceBinaryVariable = "SANDBOX_MCP_TEST_RACE_BINARY"
)

// Tests change HOME, TMPDIR and the working folder, and a build under those would start with a cold cache.
var (
	startEnviron   = os.Environ()
	startTemp      = os.TempDir()
	startFolder, _ = os.Getwd()
)

// Binary returns the path of a static sandbox-mcp that every user may run. Use it as the guest of a server
// that runs in the test's own process. The test processes of one checkout share one build.
func Binary(tb testing.TB) string {
	tb.Helper()
	path, err := staticBinary()
	if err != nil {
		tb.Fatal(err)
	}
	return path
}

// BuildBinary is [Binary] for a program that is not a test.
func BuildBinary() (string, error) { return staticBinary() }

// BinaryUnderTest returns the sandbox-mcp to run as a server or a command. It is [Binary], except that
// under `go test -race` it has the race detector too. Give it the variables of [ReportingEnv].
func BinaryUnderTest(tb testing.TB) string {
	tb.Helper()
	path, err := binaryUnderTest()
	if err != nil {
		tb.Fatal(err)
	}
	return path
}

// ReportingEnv returns the variables that tell the binary where to report coverage and data races. The test
// fails if a race has been reported by its end, so call this before starting what a clean-up will stop.
func ReportingEnv(tb testing.TB) []string {
	tb.Helper()
	var env []string
	if folder := os.Getenv("GOCOVERDIR"); folder != "" {
		env = append(env, "GOCOVERDIR="+folder)
	}
	if !raceEnabled {
		return env
	}
	folder := tb.TempDir()
	tb.Cleanup(func() {
		reports, _ := filepath.Glob(filepath.Join(folder, "race.*"))
		for _, path := range reports {
			report, _ := os.ReadFile(path)
			tb.Errorf("sandbox-mcp has a data race:\n%s", report)
		}
	})
	// By default the detector sleeps for a second before each exit.
	// The path is quoted, since a test's name may put a comma in it.
	return append(env, `GORACE=atexit_sleep_ms=0 log_path="`+filepath.Join(folder, "race")+`"`)
}

var staticBinary = sync.OnceValues(func() (string, error) {
	if path := os.Getenv(binaryVariable); path != "" {
		return filepath.Abs(path)
	}
	return build(false)
})

var binaryUnderTest = sync.OnceValues(func() (string, error) {
	static, err := staticBinary()
	if err != nil || !raceEnabled {
		return static, err
	}
	if path := os.Getenv(raceBinaryVariable); path != "" {
		return path, nil
	}
	path, err := build(true)
	if err != nil {
		return "", err
	}
	// This build is linked dynamically, so for a container it takes the static guest that lies beside it.
	// A link from an earlier run is replaced in one step, because other test processes may be using it.
	guest := filepath.Join(filepath.Dir(path), "sandbox-mcp-guest-linux-"+runtime.GOARCH)
	staged := fmt.Sprint(guest, ".", os.Getpid())
	return path, errors.Join(os.Symlink(static, staged), os.Rename(staged, guest))
})

func build(race bool) (string, error) {
	root, err := ModuleRoot()
	if err != nil {
		return "", err
	}
	if err := dependOnSources(root); err != nil {
		return "", err
	}
	folder, err := lockBuildFolder(root, race)
	if err != nil {
		return "", err
	}
	defer folder.Close()

	// The go command leaves an output that is up to date alone.
	path := filepath.Join(folder.Name(), "sandbox-mcp")
	command := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-w", fmt.Sprint("-race=", race), "-o", path, "./cmd/sandbox-mcp") //nolint:noctx // Shared by all tests.
	cgo := "CGO_ENABLED=0"
	if race {
		cgo = "CGO_ENABLED=1"
	}
	command.Dir, command.Env = root, append(slices.Clone(startEnviron), cgo, "PWD="+root)
	if out, err := command.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build sandbox-mcp: %w\n%s", err, out)
	}
	return path, errors.Join(os.Chmod(path, 0o755), folder.Chmod(0o755))
}

// ModuleRoot returns the folder that holds go.mod.
func ModuleRoot() (string, error) {
	for dir := startFolder; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf("no go.mod above %s; set %s", startFolder, binaryVariable)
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

// lockBuildFolder opens this user's folder for one kind of build of a checkout. Closing it releases the lock.
func lockBuildFolder(root string, race bool) (*os.File, error) {
	sum := sha256.Sum256(fmt.Append(nil, root, race))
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
