package guestbin

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	// keepGuests is how long the guests of other versions stay in the cache. One that is still in use is built again.
	keepGuests = 30 * 24 * time.Hour

	maxBuildOutput = 2000
)

// A builder compiles guests from the source code that a program carries, so they have the same code as that program
// whatever has become of its clone. It keeps them in a folder that all of the user's processes share.
type builder struct {
	source  fs.FS
	version string // a digest of the source
	cache   string
	notices io.Writer
}

// ownBuilder returns nil if this program does not carry its source.
var ownBuilder = sync.OnceValues(func() (*builder, error) {
	source := ownSource()
	if source == nil {
		return nil, nil
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return nil, errs.Unavailable.Errorf("there is no folder to keep the sandbox's Linux program in: %w", err)
	}
	return newBuilder(source, filepath.Join(cache, "sandbox-mcp", "guests"), os.Stderr)
})

func newBuilder(source fs.FS, cache string, notices io.Writer) (*builder, error) {
	digest := sha256.New()
	fmt.Fprintln(digest, runtime.Version())
	err := fs.WalkDir(source, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := fs.ReadFile(source, path)
		fmt.Fprintf(digest, "%q %d\n", path, len(content))
		digest.Write(content)
		return err
	})
	return &builder{source: source, version: hex.EncodeToString(digest.Sum(nil))[:idLength], cache: cache, notices: notices}, err
}

// guest returns the guest for arch, and builds it first if the cache lacks it.
func (b *builder) guest(arch string) (Binary, error) {
	path := filepath.Join(b.cache, Prefix+arch+"-"+b.version)
	if found, err := inspect(path, arch); err == nil {
		return found, nil
	}
	if err := b.build(path, arch); err != nil {
		return Binary{}, errs.Unavailable.Errorf("cannot build the program that runs in the sandbox, for linux/%s: %w; "+
			"it needs Go, and the network once, and `sandbox-mcp doctor` tries again", arch, err)
	}
	return inspect(path, arch)
}

func (b *builder) build(path, arch string) error {
	goCommand, err := findGo()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(b.cache, 0o700); err != nil {
		return err
	}
	lock, err := os.Open(b.cache)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return err
	}
	if _, err := inspect(path, arch); err == nil {
		return nil // Another process built it meanwhile.
	}
	fmt.Fprintf(b.notices, "sandbox-mcp: building the program that runs in the sandbox, for linux/%s. This happens once, and takes about a minute.\n", arch)
	b.removeOld()

	work := filepath.Join(b.cache, "build")
	if err := os.RemoveAll(work); err != nil {
		return err
	}
	defer os.RemoveAll(work)
	if err := os.CopyFS(work, b.source); err != nil {
		return err
	}
	// The user's settings for modules and proxies apply, but not those that would change the program.
	cmd := exec.Command(goCommand, "build", "-o", "guest", "./cmd/sandbox-mcp") //nolint:noctx // The next process needs the result too.
	cmd.Dir = work
	cmd.Env = append(cmd.Environ(), "GOOS=linux", "GOARCH="+arch, "GOAMD64=v1", "GOARM64=v8.0", "CGO_ENABLED=0", "GOWORK=off",
		"GOFLAGS=-trimpath -buildvcs=false -ldflags=-w")
	// The compiler inherits the lock, so that the folder stays its own if this process is killed.
	cmd.ExtraFiles = []*os.File{lock}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("go build: %w: %s", err, text.Tail(strings.TrimSpace(string(output)), maxBuildOutput))
	}
	return os.Rename(filepath.Join(work, "guest"), path)
}

func (b *builder) removeOld() {
	entries, _ := os.ReadDir(b.cache) // What stays only takes room.
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > keepGuests {
			_ = os.Remove(filepath.Join(b.cache, entry.Name()))
		}
	}
}

// findGo also looks where Go's installer and Homebrew put it, since a client that is started from the Dock has neither
// on its PATH.
func findGo() (string, error) {
	for _, name := range []string{"go", "/usr/local/go/bin/go", "/opt/homebrew/bin/go", "/usr/local/bin/go"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("the go command is not on PATH")
}
