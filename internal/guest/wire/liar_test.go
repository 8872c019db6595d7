package wire

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

func greeting(version int) string { return fmt.Sprintf("%s%d\n", greetingPrefix, version) }

// scripted connects to a guest that waits for the first call, sends these bytes, and does nothing else.
func scripted(t *testing.T, script []byte) *Session {
	host, guest := net.Pipe()
	go func() {
		_, _ = readLine(guest)
		_, _ = io.WriteString(guest, greeting(Version))
		_, _ = guest.Read(make([]byte, 1))
		_, _ = guest.Write(script)
	}()
	session, err := Connect(t.Context(), host)
	require.NoError(t, err)
	t.Cleanup(func() { _ = session.Close() })
	return session
}

func muxHeader(kind byte, flags uint16, stream, length uint32) []byte {
	header := binary.BigEndian.AppendUint16([]byte{0, kind}, flags)
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(header, stream), length)
}

// answer puts frames on the host's first stream.
func answer(frames ...[]byte) []byte {
	body := slices.Concat(frames...)
	return append(muxHeader(muxTypeData, 2, 1, uint32(len(body))), body...)
}

func message(value any) []byte {
	frame, _ := appendMessage(nil, value, MaxResponse)
	return frame
}

type lie struct {
	script []byte
	want   error
}

func lies() map[string]lie {
	const window, ping, fin = 1, 2, 4
	end := appendFrame(nil, frameEnd, nil)
	return map[string]lie{
		"silence":          {nil, context.DeadlineExceeded},
		"half a header":    {answer([]byte{2, 0}), context.DeadlineExceeded},
		"half a mux frame": {muxHeader(muxTypeData, 0, 1, 1000), context.DeadlineExceeded},
		"never ends":       {answer(message("a")), context.DeadlineExceeded},
		"huge message":     {answer([]byte{2, 0xff, 0xff, 0xff, 0xff}), errs.Unavailable},
		"huge list":        {answer(appendFrame(nil, frameMessage, []byte("\x9a\x7f\xff\xff\xff"))), errs.Unavailable},
		"deep nesting":     {answer(appendFrame(nil, frameMessage, []byte(strings.Repeat("\x81", 9999)))), errs.Unavailable},
		"wrong type":       {answer(message(7), end), errs.Unavailable},
		"unknown frame":    {answer(appendFrame(nil, 99, nil)), errs.Unavailable},
		"bytes":            {answer(appendFrame(nil, frameData, []byte("a"))), errs.Unavailable},
		"no answer":        {answer(end), errs.Unavailable},
		"two answers":      {answer(message("a"), message("b"), end), errs.Unavailable},
		"just closes":      {muxHeader(window, fin, 1, 0), errs.Unavailable},
		"opens a stream":   {muxHeader(window, muxFlagSYN, 2, 0), ErrLost},
		"pings":            {muxHeader(ping, muxFlagSYN, 0, 1), ErrLost},
		"beyond a window":  {muxHeader(muxTypeData, 0, 1, 1<<30), ErrLost},
		"not yamux":        {[]byte("panic: something else entirely"), ErrLost},
	}
}

// withTimeout is short only where the test expects it to run out.
func withTimeout(t *testing.T, runsOut bool) context.Context {
	timeout := time.Minute
	if runsOut {
		timeout = 50 * time.Millisecond
	}
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	t.Cleanup(cancel)
	return ctx
}

func TestALyingGuest(t *testing.T) {
	for name, lie := range lies() {
		t.Run(name, func(t *testing.T) {
			_, err := echo.Call(withTimeout(t, errors.Is(lie.want, context.DeadlineExceeded)), scripted(t, lie.script), "hello")
			require.ErrorIs(t, err, lie.want)
		})
	}
}

func TestAGuestThatGrantsRoomButNeverReads(t *testing.T) {
	s, err := stream.Open(t.Context(), scripted(t, muxHeader(1, 2, 1, 1<<30)), None{})
	require.NoError(t, err)
	defer s.Close()
	for chunk := make([]byte, 1<<20); err == nil; {
		_, err = s.Write(chunk)
	}
	require.ErrorIs(t, err, errs.Unavailable)
}

func TestFolderEntriesCannotClimbOut(t *testing.T) {
	for _, name := range []string{"", "..", "a/b", "a\x00"} {
		_, err := ReadDir(t.Context(), scripted(t, answer(message([]FileInfo{{Name: name}}))), Path{})
		require.ErrorIs(t, err, errs.Unavailable, name)
	}
}

func TestHandshakeFailures(t *testing.T) {
	testenv.Slow(t)
	for said, want := range map[string]string{
		greeting(Version + 1):       fmt.Sprintf("speaks version %d and this program %d", Version+1, Version),
		"exec format error\n":       `"exec format error"`,
		strings.Repeat("x", 10_000): "did not start",
		"":                          "did not answer",
	} {
		host, guest := net.Pipe()
		go func() { _, _ = io.WriteString(guest, said) }()
		_, err := Connect(withTimeout(t, said == ""), host)
		require.ErrorIs(t, err, errs.Unavailable)
		require.ErrorContains(t, err, want)
	}
}

// Whatever a guest sends, the call returns, and nothing panics or leaks.
func FuzzHost(f *testing.F) {
	for _, lie := range lies() {
		f.Add(lie.script)
	}
	f.Add(answer(message(Result{Stdout: "a", Notices: []Notice{{Port: 1}}}), appendFrame(nil, frameEnd, []byte("denied no"))))
	f.Fuzz(func(t *testing.T, script []byte) {
		for _, script := range [][]byte{script, answer(script)} {
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
			_, _ = Exec.Call(ctx, scripted(t, script), ExecRequest{})
			cancel()
		}
	})
}
