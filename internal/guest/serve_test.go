package guest_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
)

// The test binary doubles as the guest's program.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "guest" {
		os.Exit(guest.Main(os.Args[2:]))
	}
	goleak.VerifyTestMain(m)
}

func TestInfoAndLinger(t *testing.T) {
	t.Setenv("GUEST_TEST", "value")
	g := guesttest.New(t, guest.Options{Linger: true, Notes: []string{"a note"}})
	s := g.Connect(t)
	assert.Equal(t, map[string]string{"GUEST_TEST": "value"}, call(t, s, wire.Getenv, []string{"GUEST_TEST", "GUEST_ABSENT"}))
	start := time.Now()
	call(t, s, wire.Info, wire.None{})
	assert.LessOrEqual(t, time.Since(start), call(t, s, wire.Info, wire.None{}).Idle, "asking for info is not a call")
	background(t, s, wire.ExecRequest{Command: "exec sleep 600"})
	require.NoError(t, s.Close())

	s = g.Connect(t)
	eventually(t, func() bool { return call(t, s, wire.Info, wire.None{}).Connections == 1 })
	info := call(t, s, wire.Info, wire.None{})
	assert.Equal(t, []any{1, 1, time.Duration(0), []string{"a note"}, true}, []any{info.Processes, info.Commands, info.Idle, info.Notes, info.Linger})
	call(t, s, wire.SetLinger, false)
	assert.False(t, call(t, s, wire.Info, wire.None{}).Linger)
}

// answerAs reads each connection to its end, and only then answers and closes.
func answerAs(name string, listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		n, _ := io.Copy(io.Discard, conn)
		_, _ = conn.Write(make([]byte, n))
		fmt.Fprint(conn, name)
		_ = conn.Close()
	}
}

func ask(conn net.Conn, size int) (string, error) {
	defer conn.Close()
	_, err := conn.Write(make([]byte, size))
	err = errors.Join(err, conn.(interface{ CloseWrite() error }).CloseWrite())
	reply, readErr := io.ReadAll(conn)
	return string(reply[min(size, len(reply)):]), errors.Join(err, readErr)
}

func TestDial(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	go answerAs("inside", listener)
	port := listener.Addr().(*net.TCPAddr).Port
	conn, err := wire.Dial(t.Context(), s, port)
	require.NoError(t, err)
	require.NoError(t, conn.SetReadDeadline(time.Now()))
	_, err = conn.Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, conn.SetDeadline(time.Time{}))
	reply, err := ask(conn, 5<<20)
	require.NoError(t, err)
	assert.Equal(t, "inside", reply)
	require.ErrorIs(t, conn.SetWriteDeadline(time.Time{}), net.ErrClosed)

	_, err = wire.Listen(t.Context(), s, "taken", port)
	require.ErrorIs(t, err, errs.Conflict)
	// Nothing listens on a caller's port, and unlike one that was freed, no other program can take it.
	caller, err := net.Dial("tcp", listener.Addr().String())
	require.NoError(t, err)
	defer caller.Close()
	_, err = wire.Dial(t.Context(), s, caller.LocalAddr().(*net.TCPAddr).Port)
	require.ErrorIs(t, err, errs.Unavailable)
	_, err = wire.Dial(t.Context(), s, 1<<16+port)
	require.ErrorIs(t, err, errs.InvalidArgument)
}

func TestTheOldestConnectionServes(t *testing.T) {
	g := guesttest.New(t, guest.Options{Linger: true})
	older, younger := g.Connect(t), g.Connect(t)
	second, err := wire.Listen(t.Context(), younger, "proxy", 0)
	require.NoError(t, err)
	first, err := wire.Listen(t.Context(), older, "proxy", 0)
	require.NoError(t, err)
	require.Equal(t, first.Port(), second.Port())
	_, err = wire.Listen(t.Context(), older, "proxy", first.Port()^1)
	require.ErrorIs(t, err, errs.Conflict)
	go answerAs("older", first)
	go answerAs("younger", second)
	who := func(size int) string {
		conn, err := net.Dial("tcp", first.Addr().String())
		if err != nil {
			return ""
		}
		reply, _ := ask(conn, size)
		return reply
	}
	assert.Equal(t, "older", who(5<<20))
	for range wire.MaxAccepted + 1 {
		require.Equal(t, "older", who(1))
	}
	require.NoError(t, older.Close())
	eventually(t, func() bool { return who(1) == "younger" })
	require.NoError(t, second.Close())
	eventually(t, func() bool { return who(1) == "" })
}

func subscribe(t *testing.T, s *wire.Session, hooks bool) *wire.Stream {
	stream, err := wire.Watch.Open(t.Context(), s, wire.WatchRequest{Hooks: hooks, Ignore: []string{"*.local"}, Exclude: []string{"data/"}})
	require.NoError(t, err)
	require.NoError(t, stream.Recv(new(wire.Events)))
	return stream
}

// finish returns the paths in a subscription's remaining events, each with its first type.
func finish(t *testing.T, stream *wire.Stream) map[string]string {
	defer stream.Close()
	require.NoError(t, stream.CloseWrite())
	seen := map[string]string{}
	for {
		var batch wire.Events
		err := stream.Recv(&batch)
		if errors.Is(err, io.EOF) {
			return seen
		}
		require.NoError(t, err)
		for _, event := range batch.Events {
			if seen[event.Path] == "" {
				seen[event.Path] = event.Type
			}
		}
	}
}

func TestEvents(t *testing.T) {
	g := guesttest.New(t, guest.Options{})
	older, younger := g.Connect(t), g.Connect(t)
	sh(t, older, "mkdir .git data build; echo build/ > .gitignore; touch changed old")
	standby, hooks, plain := subscribe(t, younger, true), subscribe(t, older, true), subscribe(t, younger, false)
	sh(t, older, "mkdir -p x/y; touch x/y/new .git/a data/a build/a a.local; rm old")
	call(t, older, wire.Write, wire.WriteRequest{Path: named("changed"), Content: []byte("x")})
	want := map[string]string{"x/y/new": "create", "changed": "change", "old": "delete"}
	assert.Equal(t, want, finish(t, plain))
	assert.Equal(t, want, finish(t, hooks))
	sh(t, older, "touch later")
	assert.Equal(t, map[string]string{"later": "create"}, finish(t, standby))

	again := subscribe(t, older, false)
	defer again.Close()
	sh(t, older, "rm later")
	var batch wire.Events
	require.NoError(t, again.Recv(&batch))
	assert.Equal(t, "later", batch.Events[0].Path)
}

func TestUsage(t *testing.T) {
	for _, args := range [][]string{nil, {"serve"}, {"serve", "--root", "relative", "--state", "s", "--socket", "@s"}, {"relay"}, {"relay", "--what"}} {
		assert.Equal(t, 2, guest.Main(args), args)
	}
}
