package store

import (
	"io"
	"net"
	"net/url"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/audit"
	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/record"
	"sandbox-mcp/internal/tree"
)

// A relay stands between a store and one of the test's servers, and can drop every connection.
type relay struct {
	address string
	mu      sync.Mutex
	down    bool
	conns   []net.Conn
}

func newRelay(t *testing.T, target string) *relay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	r := &relay{address: listener.Addr().String()}
	var group sync.WaitGroup
	t.Cleanup(func() { listener.Close(); r.setDown(true); group.Wait() })
	group.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far := r.connect(near, target)
			if far == nil {
				near.Close()
				continue
			}
			group.Go(func() { _, _ = io.Copy(far, near); far.Close() })
			group.Go(func() { _, _ = io.Copy(near, far); near.Close() })
		}
	})
	return r
}

func (r *relay) connect(near net.Conn, target string) net.Conn {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.down {
		return nil
	}
	far, err := net.Dial("tcp", target)
	if err != nil {
		return nil
	}
	r.conns = append(r.conns, near, far)
	return far
}

func (r *relay) setDown(down bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, conn := range r.conns {
		conn.Close()
	}
	r.down, r.conns = down, nil
}

func unavailable(t *testing.T, err error) {
	t.Helper()
	require.Equal(t, errs.Unavailable, errs.ClassOf(err), "%v", err)
}

func eventually(t *testing.T, try func() bool) {
	t.Helper()
	require.Eventually(t, try, time.Minute, 10*time.Millisecond)
}

func TestTheDatabaseGoesAway(t *testing.T) {
	t.Parallel()
	ctx, options := t.Context(), shared(t)
	other := open(t, options)
	var link *relay
	options.Database = editURL(t, options.Database, func(u *url.URL, _ url.Values) {
		link = newRelay(t, u.Host)
		u.Host = link.address
	})
	s := open(t, options)
	c := save(t, s, "t", contentFor(1))
	unlock, err := s.Records().Lock(ctx, "held", record.Exclusive)
	require.NoError(t, err)
	b := begin(t, s)
	root, err := put(t, b, tree.Empty, contentFor(2))
	require.NoError(t, err)

	link.setDown(true)
	unavailable(t, s.Ping(ctx))
	unavailable(t, b.Commit(ctx))
	unavailable(t, s.Audit().Append(ctx, audit.Entry{}))
	unavailable(t, s.Checkpoints("").CheckBlob(ctx, blobOf("1").hash()))
	_, err = trySave(t, s, "t", tree.Empty, nil)
	unavailable(t, err)
	_, err = Open(ctx, options)
	unavailable(t, err)
	free := func() bool {
		unlock, err := other.Records().TryLock(ctx, "held", record.Shared)
		if unlock != nil {
			unlock()
		}
		return err == nil && unlock != nil
	}
	eventually(t, free)

	link.setDown(false)
	eventually(t, func() bool { return !free() })
	unlock()
	require.True(t, free())
	eventually(t, func() bool { return s.Checkpoints("").Pin(ctx, "p", []tree.Hash{root}, b) == nil })
	requireSaved(t, s, c.ID, contentFor(1))
	save(t, s, "t", contentFor(3))
	require.Empty(t, verify(t, s))
}

func TestTheBucketGoesAway(t *testing.T) {
	t.Parallel()
	ctx, options := t.Context(), shared(t)
	var link *relay
	options.Blobs = editURL(t, options.Blobs, func(_ *url.URL, query url.Values) {
		query.Set("endpoint", editURL(t, query.Get("endpoint"), func(u *url.URL, _ url.Values) {
			link = newRelay(t, u.Host)
			u.Host = link.address
		}))
	})
	s := open(t, options)
	c := save(t, s, "t", contentFor(1))
	b := begin(t, s)
	root, err := put(t, b, tree.Empty, contentFor(2))
	require.NoError(t, err)

	link.setDown(true)
	unavailable(t, s.Ping(ctx))
	unavailable(t, b.Commit(ctx))
	_, err = tryLoad(t, s, c.ID)
	unavailable(t, err)
	_, err = s.Verify(ctx)
	unavailable(t, err)

	link.setDown(false)
	require.NoError(t, s.Ping(ctx))
	require.NoError(t, s.Checkpoints("").Pin(ctx, "p", []tree.Hash{root}, b))
	requireSaved(t, s, c.ID, contentFor(1))
	require.Empty(t, verify(t, s))
}

func TestAMissingBucketIsMade(t *testing.T) {
	t.Parallel()
	options := shared(t)
	options.Database = ""
	options.Blobs = editURL(t, options.Blobs, func(u *url.URL, _ url.Values) { u.Host, u.Path = "made-on-demand", "/a/prefix" })
	s := open(t, options)
	require.Empty(t, packs(t, s))
	c := save(t, s, "t", contentFor(1))
	requireSaved(t, s, c.ID, contentFor(1))
	require.Len(t, packs(t, s), 1)
}
