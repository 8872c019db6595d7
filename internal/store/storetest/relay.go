package storetest

import (
	"io"
	"net"
	"net/url"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// A Relay stands between a store and one of the test's servers, and can drop every connection.
type Relay struct {
	mu     sync.Mutex
	target string
	down   bool
	conns  []net.Conn
	trip   func()
	budget int
}

// RelayDatabase puts a relay in a database's URL.
func RelayDatabase(tb testing.TB, database *string) (r *Relay) {
	*database = EditURL(tb, *database, func(u *url.URL, _ url.Values) { r = relayTo(tb, u) })
	return r
}

// RelayBucket puts a relay in a bucket's URL.
func RelayBucket(tb testing.TB, blobs *string) (r *Relay) {
	*blobs = EditURL(tb, *blobs, func(_ *url.URL, query url.Values) {
		query.Set("endpoint", EditURL(tb, query.Get("endpoint"), func(u *url.URL, _ url.Values) { r = relayTo(tb, u) }))
	})
	return r
}

func relayTo(tb testing.TB, u *url.URL) *Relay {
	listener, err := new(net.ListenConfig).Listen(tb.Context(), "tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	r := &Relay{target: u.Host}
	u.Host = listener.Addr().String()
	var group sync.WaitGroup
	tb.Cleanup(func() { listener.Close(); r.SetDown(true); group.Wait() })
	group.Go(func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far := r.connect(near)
			if far == nil {
				near.Close()
				continue
			}
			group.Go(func() { _, _ = io.Copy(io.MultiWriter(meter{r}, far), near); far.Close() })
			group.Go(func() { _, _ = io.Copy(near, far); near.Close() })
		}
	})
	return r
}

func (r *Relay) connect(near net.Conn) net.Conn {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.down {
		return nil
	}
	far, err := net.Dial("tcp", r.target) //nolint:noctx // A store is closed after its test's context has ended.
	if err != nil {
		return nil
	}
	r.conns = append(r.conns, near, far)
	return far
}

// SetDown drops every connection, and with down refuses new ones.
func (r *Relay) SetDown(down bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, conn := range r.conns {
		conn.Close()
	}
	r.down, r.conns = down, nil
}

// Redirect drops every connection, and leads new ones to the server of a URL.
func (r *Relay) Redirect(address string) {
	u, _ := url.Parse(address)
	r.mu.Lock()
	r.target = u.Host
	r.mu.Unlock()
	r.SetDown(false)
}

// TripAfter has the relay call trip, once, in place of passing on more than budget bytes to the server.
func (r *Relay) TripAfter(budget int, trip func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.budget, r.trip = budget, trip
}

// A meter charges what is written to its relay's budget.
type meter struct{ *Relay }

func (m meter) Write(p []byte) (int, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.budget -= len(p)
	if m.trip != nil && m.budget < 0 {
		m.trip()
		m.trip = nil
		return 0, io.ErrClosedPipe
	}
	return len(p), nil
}
