// Package onhost is what the providers that run on this machine share: a folder for each environment,
// and a detached guest that listens on a socket in it.
//
// The folder is the whole record, so any process can list, reach and stop any environment. A folder
// appears and disappears in one step. A guest is known by a lock that it holds, never by a stored
// process id, so no other process is ever signalled.
package onhost

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	files "sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/sockets"
)

const (
	newPrefix   = ".new-"
	trashPrefix = ".trash-"
)

// A Driver is the part in which the providers differ.
type Driver interface {
	// Prepare adds to the folder of a new environment, which is not yet at its final path.
	Prepare(folder Folder, spec provider.Spec) error

	// Command returns a process that can become the guest of any environment, through [Inherit] and [Ready].
	Command() (*exec.Cmd, error)

	// Settings returns what such a process needs to serve this environment. The caller closes the files.
	Settings(folder Folder, spec provider.Spec, pid int) (settings any, files []*os.File, err error)

	// End ends the guest, and all that it started.
	End(ctx context.Context, guest *Process) error

	// Release frees what Settings took, once the guest has ended. It may be called again.
	Release(folder Folder)
}

// A Folder holds one environment.
type Folder string

// Path returns the path of an entry.
func (f Folder) Path(names ...string) string {
	return filepath.Join(string(f), filepath.Join(names...))
}

// Workspace returns the folder of the project's copy.
func (f Folder) Workspace() string { return f.Path("workspace") }

// State returns the guest's private folder.
func (f Folder) State() string { return f.Path("state") }

// Environments implements all of [provider.Provider] but Check.
type Environments struct {
	provider.Defaults
	dir      string
	driver   Driver
	children children
}

// New returns the environments in dir, which is made on first use.
func New(dir string, driver Driver) *Environments {
	if absolute, err := filepath.Abs(dir); err == nil {
		dir = absolute
	}
	return &Environments{dir: dir, driver: driver}
}

// Folder returns the folder of an environment, whether or not it exists.
func (e *Environments) Folder(id string) (Folder, error) {
	if id == "" || id[0] == '.' || strings.ContainsAny(id, "/\x00") {
		return "", errs.InvalidArgument.Errorf("%q is not a sandbox's key", id)
	}
	return Folder(filepath.Join(e.dir, id)), nil
}

// Folders implements [provider.Provider]. It never returns the folder of [provider.Spec.Bind].
func (e *Environments) Folders(id string) (workspace, state string) {
	folder, err := e.Folder(id)
	if err != nil {
		return "", ""
	}
	return folder.Workspace(), folder.State()
}

// Create implements [provider.Provider].
func (e *Environments) Create(ctx context.Context, spec provider.Spec) error {
	folder, err := e.Folder(spec.ID)
	if err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := os.MkdirAll(e.dir, 0o700); err != nil {
		return errs.Unavailable.Errorf("%w; choose another state folder with --state-dir", err)
	}
	defer e.blockSweeps()()
	draft := Folder(filepath.Join(e.dir, newPrefix+rand.Text()))
	if err = e.fill(draft, spec); err == nil {
		err = os.Rename(string(draft), string(folder))
	}
	if err == nil {
		return nil
	}
	_ = RemoveTree(string(draft)) // A later sweep takes what stays.
	if errors.Is(err, fs.ErrExist) {
		return errs.Conflict.Errorf("sandbox %s exists already", spec.ID)
	}
	return fmt.Errorf("create sandbox %s: %w", spec.ID, err)
}

func (e *Environments) fill(folder Folder, spec provider.Spec) error {
	if err := os.Mkdir(string(folder), 0o700); err != nil {
		return errs.Unavailable.Errorf("%w; choose another state folder with --state-dir", err)
	}
	if err := errors.Join(
		os.Mkdir(folder.Workspace(), 0o755),
		os.Mkdir(folder.State(), 0o700),
		files.EpochOf(cmp.Or(spec.Bind, folder.Workspace())).Start(folder.State()),
		writeLabels(folder, spec),
	); err != nil {
		return err
	}
	return e.driver.Prepare(folder, spec)
}

// writeLabels writes the labels if they are missing or blank. They are not synced, so a power cut can empty them.
func writeLabels(folder Folder, spec provider.Spec) error {
	if kept, _ := os.ReadFile(folder.Path("labels")); !atomicfile.ContentLost(kept) {
		return nil
	}
	labels := url.Values{}
	for name, value := range spec.Labels {
		labels.Set(name, value)
	}
	return os.WriteFile(folder.Path("labels"), []byte(labels.Encode()), 0o600)
}

// List implements [provider.Provider].
func (e *Environments) List(context.Context) ([]provider.Environment, error) {
	e.sweep()
	entries, err := os.ReadDir(e.dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("list sandboxes: %w", err)
	}
	var found []provider.Environment
	for _, entry := range entries {
		folder, err := e.Folder(entry.Name())
		if err != nil || !entry.IsDir() {
			continue
		}
		encoded, err := os.ReadFile(folder.Path("labels"))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("list sandboxes: %w", err)
		}
		values, _ := url.ParseQuery(string(encoded)) // One damaged label must not hide the environment.
		labels := make(map[string]string, len(values))
		for name := range values {
			labels[name] = values.Get(name)
		}
		_, running := lockHolder(folder)
		found = append(found, provider.Environment{ID: entry.Name(), Labels: labels, Running: running})
	}
	return found, nil
}

// Stop implements [provider.Provider].
func (e *Environments) Stop(ctx context.Context, id string) error {
	folder, err := e.Folder(id)
	if err != nil {
		return err
	}
	if err := e.stop(ctx, folder); err != nil {
		return fmt.Errorf("stop sandbox %s: %w", id, err)
	}
	return nil
}

func (e *Environments) stop(ctx context.Context, folder Folder) error {
	guest, err := findGuest(folder)
	if err != nil {
		return err
	}
	if guest != nil {
		defer guest.release()
		if err := e.driver.End(ctx, guest); err != nil {
			return err
		}
	}
	e.driver.Release(folder)
	return nil
}

// Destroy implements [provider.Provider].
func (e *Environments) Destroy(ctx context.Context, id string) error {
	if err := e.Stop(ctx, id); err != nil {
		return err
	}
	defer e.sweep()
	defer e.blockSweeps()()
	trash := filepath.Join(e.dir, trashPrefix+rand.Text())
	err := os.Rename(filepath.Join(e.dir, id), trash)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		// A full disk can refuse the new name, and removing a sandbox is how a user makes room.
		trash = filepath.Join(e.dir, id)
	}
	// Sync the rename. If a power cut undid it, the folder would look like a sandbox whose record was lost.
	if dir, err := os.Open(e.dir); err == nil {
		_ = dir.Sync() // The removal must go on regardless.
		_ = dir.Close()
	}
	if err := RemoveTree(trash); err != nil {
		return fmt.Errorf("remove sandbox %s: %w", id, err)
	}
	return nil
}

// Close implements [provider.Provider].
func (e *Environments) Close() error {
	e.children.close()
	return nil
}

// DiskUse implements [provider.Provider].
func (e *Environments) DiskUse(ctx context.Context, id string) (int64, error) {
	folder, err := e.Folder(id)
	if err != nil {
		return 0, err
	}
	return DiskUse(ctx, string(folder))
}

// DiskUse returns the bytes that a folder takes. It passes over what it cannot read.
func DiskUse(ctx context.Context, folder string) (size int64, err error) {
	const blockSize = 512
	err = filepath.WalkDir(folder, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return ctx.Err()
		}
		if info, err := entry.Info(); err == nil {
			stat := info.Sys().(*syscall.Stat_t)
			links := int64(1)
			if !info.IsDir() {
				links = max(int64(stat.Nlink), 1)
			}
			size += stat.Blocks * blockSize / links
		}
		return ctx.Err()
	})
	return size, err
}

const socketFile = "guest.sock"

// Connect implements [provider.Provider].
func (e *Environments) Connect(ctx context.Context, spec provider.Spec) (io.ReadWriteCloser, error) {
	folder, err := e.Folder(spec.ID)
	if err != nil {
		return nil, err
	}
	for _, path := range []string{folder.Workspace(), folder.State()} {
		if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
			return nil, errs.NotFound.Errorf("sandbox %s has no files at %s", spec.ID, path)
		}
	}
	stream, err := e.connect(ctx, folder, spec)
	if err != nil {
		return nil, fmt.Errorf("start sandbox %s: %w", spec.ID, err)
	}
	return stream, nil
}

func (e *Environments) connect(ctx context.Context, folder Folder, spec provider.Spec) (net.Conn, error) {
	unlock, err := lockFolder(ctx, folder)
	if err != nil {
		return nil, err
	}
	defer unlock()

	if _, running := lockHolder(folder); running {
		// Only a guest that no longer listens is replaced: after any other error it may be at work.
		stream, err := dial(ctx, folder)
		if !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, fs.ErrNotExist) {
			return stream, err
		}
	}
	if spec.NoStart {
		return nil, provider.ErrStopped
	}
	if err := e.stop(ctx, folder); err != nil {
		return nil, err
	}
	_ = writeLabels(folder, spec) // They matter only if the store is lost, and a full disk must not stop the start.
	if err := e.start(ctx, folder, spec); err != nil {
		e.driver.Release(folder)
		return nil, err
	}
	return dial(ctx, folder)
}

// lockFolder makes callers in all processes take turns, so that only one starts the guest.
func lockFolder(ctx context.Context, folder Folder) (unlock func(), err error) {
	dir, err := os.Open(string(folder))
	if err != nil {
		return nil, err
	}
	for {
		if err = ctx.Err(); err == nil {
			err = unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		}
		if err == nil {
			return func() { unlockAndClose(dir) }, nil
		}
		if !errors.Is(err, unix.EWOULDBLOCK) {
			return nil, errors.Join(err, dir.Close())
		}
		time.Sleep(pollInterval)
	}
}

func dial(ctx context.Context, folder Folder) (net.Conn, error) {
	return sockets.Dial(ctx, folder.Path(socketFile))
}

// listen makes the guest's socket on this side, where no command can name it.
func listen(folder Folder) (*os.File, error) {
	listener, err := sockets.Listen(folder.Path(socketFile))
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	return listener.File()
}

// lockAll locks the folder of all environments, and returns nil if it cannot.
func (e *Environments) lockAll(how int) (unlock func()) {
	dir, err := os.Open(e.dir)
	if err != nil {
		return nil
	}
	if unix.Flock(int(dir.Fd()), how) != nil {
		_ = dir.Close()
		return nil
	}
	return func() { unlockAndClose(dir) }
}

// unlockAndClose unlocks first, because a child between fork and exec has a copy of the descriptor.
func unlockAndClose(dir *os.File) {
	_ = unix.Flock(int(dir.Fd()), unix.LOCK_UN)
	_ = dir.Close()
}

// blockSweeps keeps every process from sweeping, while a half-made or half-removed folder is in use.
func (e *Environments) blockSweeps() (release func()) {
	if unlock := e.lockAll(unix.LOCK_SH); unlock != nil {
		return unlock
	}
	return func() {} // Then no sweep gets its lock either.
}

// sweep removes the folders that a process left when it died in Create or Destroy.
func (e *Environments) sweep() {
	unlock := e.lockAll(unix.LOCK_EX | unix.LOCK_NB)
	if unlock == nil {
		return
	}
	entries, _ := os.ReadDir(e.dir)
	unlock()
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), newPrefix) || strings.HasPrefix(entry.Name(), trashPrefix) {
			_ = RemoveTree(filepath.Join(e.dir, entry.Name())) // The next sweep tries again.
		}
	}
}
