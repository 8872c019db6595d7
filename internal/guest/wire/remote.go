package wire

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"

	"sandbox-mcp/internal/guest/wire/durable"
)

// Across a network, a stream can move at most its window in one round trip. But its reader must also have that much
// room, and commands can open hundreds of streams through the proxy. Yamux has one window for all its streams, so a
// remote session has two yamux sessions: one for calls, and one for the few streams that carry files.
const (
	remoteWindow = 1 << 20
	bulkWindow   = 16 << 20
)

// isBulk reports whether a method may carry many files.
func isBulk(method string) bool {
	switch method {
	case string(FolderScan), string(FolderEdit), string(FileOpen), string(FileCreate),
		string(HomePack), string(HomeUnpack), string(CachesPack), string(CachesUnpack):
		return true
	}
	return false
}

// ConnectRemote is [Connect] for a guest across a network. The session is compressed, and outlives a connection that
// is dropped: its calls only pause until redial has made another. Redial gives [durable.ErrGone] if the guest has ended.
func ConnectRemote(ctx context.Context, conn io.ReadWriteCloser, redial durable.Redial) (*Session, error) {
	if err := handshake(ctx, conn); err != nil {
		return nil, err
	}
	remote := durable.Dial(conn, func(ctx context.Context) (io.ReadWriteCloser, error) {
		conn, err := redial(ctx)
		if err == nil {
			err = handshake(ctx, conn)
		}
		if errors.Is(err, ErrVersion) {
			err = durable.ErrGone
		}
		return conn, err
	})
	config := muxConfig(remoteWindow)
	config.EnableKeepAlive = false // The link has its own heartbeat.
	bulkConfig := config.Clone()
	bulkConfig.MaxStreamWindowSize = bulkWindow
	s := newSession(remote.Calls, config)
	s.remote, s.bulk = remote, newSession(remote.Bulk, bulkConfig)
	return s, nil
}

// HangUp ends the session with a [Session.LinkID], whose host has died, on a new connection to its guest. It closes conn.
func HangUp(ctx context.Context, conn io.ReadWriteCloser, id durable.ID) error {
	if err := handshake(ctx, conn); err != nil {
		return err
	}
	durable.HangUp(ctx, conn, id)
	return nil
}

// Remote reports whether the session came from [ConnectRemote]. Bytes then cost more than processor time.
func (s *Session) Remote() bool { return s.remote != nil }

// LinkID names a remote session to its guest.
func (s *Session) LinkID() durable.ID { return s.remote.ID() }

// AwaitLink is [durable.Link.Await]. Call it before work that should rather fail than wait out a long outage.
// If the link has ended, so has the session when this returns.
func (s *Session) AwaitLink(ctx context.Context) error {
	if s.remote == nil {
		return nil
	}
	err := s.remote.Await(ctx)
	select {
	case <-s.remote.Done():
		<-s.Done()
	default:
	}
	return err
}

// serveRemote answers the calls on a link until it or ctx ends.
func (m *Mux) serveRemote(ctx context.Context, remote *durable.Link) {
	ctx = context.WithValue(ctx, linkKey{}, remote)
	var bulk sync.WaitGroup
	bulk.Go(func() {
		m.serveCalls(ctx, remote.Bulk, uint32(min(max(cmp.Or(m.MaxWindow, bulkWindow), remoteWindow), bulkWindow)))
	})
	m.serveCalls(ctx, remote.Calls, remoteWindow)
	bulk.Wait()
}

type linkKey struct{}

// IsRemote reports whether a handler's host is across a network.
func IsRemote(ctx context.Context) bool { return ctx.Value(linkKey{}) != nil }

// OutOfReach returns a function that reports whether the link to a handler's host is down now. Work that any host can
// do should then go to another.
func OutOfReach(ctx context.Context) func() bool {
	remote, _ := ctx.Value(linkKey{}).(*durable.Link)
	return func() bool { return remote != nil && remote.Down() }
}
