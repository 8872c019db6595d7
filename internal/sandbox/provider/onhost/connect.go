package onhost

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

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

func dial(ctx context.Context, folder Folder) (stream net.Conn, err error) {
	err = withShortPath(folder, func(short Folder) (err error) {
		stream, err = new(net.Dialer).DialContext(ctx, "unix", short.Path(socketFile))
		return err
	})
	return stream, err
}

// listen makes the guest's socket on this side, where no command can name it.
func listen(folder Folder) (socket *os.File, err error) {
	if err := os.Remove(folder.Path(socketFile)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	err = withShortPath(folder, func(short Folder) error {
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: short.Path(socketFile)})
		if err != nil {
			return err
		}
		defer listener.Close()
		listener.SetUnlinkOnClose(false)
		socket, err = listener.File()
		return err
	})
	return socket, err
}
