package guest_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/guest/wire/durable"
	"sandbox-mcp/test/testenv/slowlink"
)

func TestACommandSurvivesCutsAndRunsOnce(t *testing.T) {
	t.Parallel()
	const lines = 50_000
	var want strings.Builder
	for i := range lines {
		fmt.Fprintln(&want, i+1)
	}
	for seed := range uint64(3) {
		root := t.TempDir()
		session, relay := guesttest.New(t, guest.Options{Root: root}).ConnectRemote(t)
		cuts, gap := rand.New(rand.NewPCG(seed, 0)), int64(400)
		relay.CutAfter(func() int64 {
			gap *= 2
			return gap/2 + cuts.Int64N(gap)
		})
		traffic := relay.Measure(func() {
			command, err := wire.Start(t.Context(), session, wire.ExecRequest{Command: "echo ran >> runs; cat; exit 7"})
			require.NoError(t, err)
			go func() {
				_, _ = io.WriteString(command, want.String())
				_ = command.CloseWrite()
			}()
			var output bytes.Buffer
			result, err := command.Wait(&output, io.Discard)
			require.NoError(t, err)
			assert.Equal(t, 7, result.ExitCode)
			assert.Equal(t, want.String(), output.String())
		})
		assert.Positive(t, traffic.Connections, "seed %d", seed)
		runs, err := os.ReadFile(filepath.Join(root, "runs"))
		require.NoError(t, err)
		assert.Equal(t, "ran\n", string(runs))
	}
}

func TestAPortGoesToAHostThatIsInReach(t *testing.T) {
	t.Parallel()
	g := guesttest.New(t, guest.Options{})
	older, relay := g.ConnectRemote(t)
	newer := g.Connect(t)
	var listeners []*wire.Listener
	for _, session := range []*wire.Session{older, newer} {
		listener, err := wire.Listen(t.Context(), session, "proxy", 0)
		require.NoError(t, err)
		defer listener.Close()
		listeners = append(listeners, listener)
	}
	connect := func(to *wire.Listener) (inside, outside net.Conn) {
		inside, err := net.Dial("tcp", to.Addr().String())
		require.NoError(t, err)
		outside, err = to.Accept()
		require.NoError(t, err)
		t.Cleanup(func() { _, _ = inside.Close(), outside.Close() })
		return inside, outside
	}
	inside, outside := connect(listeners[0])

	relay.SetDown(true)
	require.Eventually(t, func() bool {
		info, err := wire.Info.Call(t.Context(), newer, wire.None{})
		return err == nil && info.Connections == 1
	}, time.Minute, time.Millisecond)
	connect(listeners[1])
	_, err := io.WriteString(inside, "sent meanwhile")
	require.NoError(t, err)

	relay.SetDown(false)
	got := make([]byte, len("sent meanwhile"))
	_, err = io.ReadFull(outside, got)
	require.NoError(t, err)
	assert.Equal(t, "sent meanwhile", string(got))
}

func TestALargeFileIsCompressedAndNeedsFewRoundTrips(t *testing.T) {
	t.Parallel()
	session, relay := guesttest.New(t, guest.Options{}).ConnectRemote(t)
	content, file := bytes.Repeat([]byte("a line of text\n"), 500_000), wire.Path{Name: "large"}
	there := func() {
		_, err := wire.Create(t.Context(), session, wire.CreateRequest{Path: file}, bytes.NewReader(content))
		require.NoError(t, err)
	}
	back := func() {
		reader, _, err := wire.Open(t.Context(), session, wire.OpenRequest{Path: file})
		require.NoError(t, err)
		defer reader.Close()
		got, err := io.ReadAll(reader)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(content, got))
	}
	// With the window of a local session it would take 30. The relay counts too many if trips are short beside the work.
	const trips = 14
	var traffic slowlink.Traffic
	for try := 0; try < 5 && (try == 0 || traffic.RoundTrips > trips); try++ {
		relay.SetRoundTrip(50 * time.Millisecond << try)
		file.Name = fmt.Sprint("large", try)
		traffic = relay.Measure(func() { there(); back() })
	}
	assert.Less(t, traffic.Up+traffic.Down, int64(len(content)/20))
	assert.LessOrEqual(t, traffic.RoundTrips, trips)
}

// A deafConn loses what arrives once it is deaf.
type deafConn struct {
	net.Conn
	deaf atomic.Bool
}

func (c *deafConn) Read(p []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(p); err != nil || !c.deaf.Load() {
			return n, err
		}
	}
}

func TestACallWhoseConfirmationWasLostMayHaveRun(t *testing.T) {
	t.Parallel()
	for _, remote := range []bool{true, false} {
		root, ctx := t.TempDir(), t.Context()
		raw, err := net.Dial("unix", guesttest.New(t, guest.Options{Root: root}).Socket)
		require.NoError(t, err)
		conn := &deafConn{Conn: raw}
		var session *wire.Session
		var end io.Closer
		if remote {
			session, err = wire.ConnectRemote(ctx, conn, func(context.Context) (io.ReadWriteCloser, error) { return nil, durable.ErrGone })
			end = conn
		} else {
			session, err = wire.Connect(ctx, conn)
			end = session
		}
		require.NoError(t, err)
		t.Cleanup(func() { _ = session.Close() })
		call := func() error {
			_, _, err := wire.Exec.CallWith(ctx, session, wire.Steps{}, wire.ExecRequest{Command: "touch ran"})
			return err
		}

		conn.deaf.Store(true)
		failed := make(chan error, 1)
		go func() { failed <- call() }()
		require.EventuallyWithT(t, func(t *assert.CollectT) { assert.FileExists(t, filepath.Join(root, "ran")) }, time.Minute, time.Millisecond)
		_ = end.Close()
		err = <-failed
		require.ErrorIs(t, err, wire.ErrLost)
		require.NotErrorIs(t, err, wire.ErrNotRun)
		require.ErrorContains(t, err, "may have run")

		require.ErrorIs(t, call(), wire.ErrNotRun)
	}
}
