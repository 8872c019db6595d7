// Package sockets opens Unix sockets at paths of any length. The kernel takes only about a hundred bytes.
package sockets

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
)

// Dial connects to the socket at path.
func Dial(ctx context.Context, path string) (conn net.Conn, err error) {
	err = withShortPath(filepath.Dir(path), func(short string) (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", filepath.Join(short, filepath.Base(path)))
		return err
	})
	return conn, err
}

// Listen makes a socket at path, in place of any that is there. Closing the listener leaves the file.
func Listen(path string) (listener *net.UnixListener, err error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	err = withShortPath(filepath.Dir(path), func(short string) (err error) {
		listener, err = net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: filepath.Join(short, filepath.Base(path))})
		return err
	})
	if err == nil {
		listener.SetUnlinkOnClose(false)
	}
	return listener, err
}
