// Package guesttest runs a real guest inside a test's process, without isolation.
package guesttest

import (
	"context"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/test/testenv/slowlink"
)

// A Guest lasts until its test ends, at most.
type Guest struct {
	Socket string
	Done   <-chan struct{} // closed when it has ended
}

// Start returns a session with a new guest whose workspace is root.
func Start(tb testing.TB, root string) *wire.Session {
	tb.Helper()
	return New(tb, guest.Options{Root: root, Linger: true}).Connect(tb)
}

// New starts a guest. It supplies the listener, and the folders that options leaves empty.
func New(tb testing.TB, options guest.Options) *Guest {
	tb.Helper()
	// A test's own folder can be too long for a socket.
	folder, err := os.MkdirTemp("", "guest")
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = os.RemoveAll(folder) })
	if options.Root == "" {
		options.Root = tb.TempDir()
	}
	if options.State == "" {
		options.State = tb.TempDir()
	}
	done := make(chan struct{})
	g := &Guest{Socket: filepath.Join(folder, "socket"), Done: done}
	options.Listener, err = net.Listen("unix", g.Socket)
	require.NoError(tb, err)
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer close(done)
		assert.NoError(tb, guest.Serve(ctx, options))
	}()
	tb.Cleanup(func() {
		cancel()
		<-done
	})
	return g
}

// ConnectRemote opens a remote session through a new relay.
func (g *Guest) ConnectRemote(tb testing.TB) (*wire.Session, *slowlink.Relay) {
	tb.Helper()
	relay := slowlink.New(tb, "unix", g.Socket)
	dial := func(ctx context.Context) (io.ReadWriteCloser, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", relay.Address)
	}
	conn, err := dial(tb.Context())
	require.NoError(tb, err)
	session, err := wire.ConnectRemote(tb.Context(), conn, dial)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = session.Close() })
	// A link can be made again only once the guest knows of it.
	_, err = wire.Info.Call(tb.Context(), session, wire.None{})
	require.NoError(tb, err)
	return session, relay
}

// Connect opens one more session.
func (g *Guest) Connect(tb testing.TB) *wire.Session {
	tb.Helper()
	conn, err := net.Dial("unix", g.Socket)
	require.NoError(tb, err)
	session, err := wire.Connect(tb.Context(), conn)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = session.Close() })
	return session
}
