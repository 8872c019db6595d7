package team

import (
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/tools/team/session"
)

func TestSpareConnectionsGiveWayAndStalledOnesEnd(t *testing.T) {
	t.Parallel()
	plain, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	all := newConnections(2, 50*time.Millisecond)
	listener := all.track(plain, listenerRole{})
	defer listener.Close()
	pair := func() (net.Conn, *connection) {
		near, err := net.Dial("tcp", listener.Addr().String())
		require.NoError(t, err)
		far, err := listener.Accept()
		require.NoError(t, err)
		t.Cleanup(func() { _, _ = near.Close(), far.Close() })
		return near, far.(*connection)
	}
	_, working := pair()
	release := working.markBusy()
	silent, _ := pair()
	pair()
	pair()
	_, err = silent.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
	require.Equal(t, 3, all.count())

	_, err = working.Write(make([]byte, 64<<20))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, working.Close())
	release()
	require.Equal(t, 2, all.idle.Len())
}

func TestAUsersShare(t *testing.T) {
	t.Parallel()
	u, now := newUsers(DefaultRate, DefaultBurst), time.Now()
	of := func(tenant string, r route) *activeRequest {
		return &activeRequest{client: client{tenant: tenant}, route: r}
	}
	for range maxInFlight {
		require.NoError(t, u.enter(of("ann", routeMCP), now))
	}
	require.ErrorContains(t, u.enter(of("ann", routeMCP), now), "requests open")
	ann, bob := of("ann", routePreview), of("bob", routeMCP)
	require.NoError(t, u.enter(ann, now))
	require.NoError(t, u.enter(bob, now))

	u.leave(ann, now, false)
	u.leave(bob, now, false)
	require.Empty(t, u.sweep(now))
	require.Equal(t, []client{bob.client}, u.sweep(now.Add(time.Second)), "a client with a request open stays")
}

func TestAStreamsSubscriptionsAreBounded(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	ann, r := d.token("ann"), d.replica(Options{})
	status := func(subscriptions int, headers []string) int {
		uris := `"sandbox://a/events"` + strings.Repeat(`,"sandbox://a/events"`, subscriptions-1)
		body := `{"jsonrpc":"2.0","id":1,"method":"subscriptions/listen","params":{"notifications":{"resourceSubscriptions":[` + uris + `]},` + modernMeta + `}}`
		stream := r.open(http.MethodPost, r.url, body, headers...)
		defer stream.Body.Close()
		return stream.StatusCode
	}
	modern := modernHeaders(ann, "subscriptions/listen")
	require.Equal(t, http.StatusOK, status(session.MaxSubscriptions, modern))
	require.Equal(t, http.StatusBadRequest, status(session.MaxSubscriptions+1, modern))
	require.Equal(t, http.StatusBadRequest, status(session.MaxSubscriptions+1, r.initialize(ann)), "nor in a session")
}
