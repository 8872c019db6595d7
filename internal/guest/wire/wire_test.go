package wire

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"sandbox-mcp/internal/support/errs"
)

const (
	echo   Method[string, string] = "echo"
	stream StreamMethod[None]     = "stream"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func serve(tb testing.TB, mux *Mux) *Session {
	host, guest := net.Pipe()
	var serving sync.WaitGroup
	serving.Go(func() { assert.NoError(tb, mux.Serve(context.Background(), guest)) })
	session, err := Connect(tb.Context(), host)
	require.NoError(tb, err)
	tb.Cleanup(func() {
		_ = session.Close()
		serving.Wait()
	})
	return session
}

func serveStream(t *testing.T, handler func(context.Context, *Stream) error) *Session {
	mux := new(Mux)
	stream.Handle(mux, func(ctx context.Context, _ None, s *Stream) error { return handler(ctx, s) })
	return serve(t, mux)
}

func awaitNoStream(t *testing.T, session *Session) {
	require.Eventually(t, func() bool { return session.mux.NumStreams() == 0 }, time.Minute, time.Millisecond)
}

func echoMux() *Mux {
	mux := new(Mux)
	echo.Handle(mux, func(_ context.Context, text string) (string, error) {
		if class, ok := strings.CutPrefix(text, "fail "); ok {
			return "", errs.Class(class).Errorf("as asked")
		}
		if text == "panic" {
			panic("as asked")
		}
		return text, nil
	})
	return mux
}

func TestCallsCarryAnyBytesAndLeaveNoStream(t *testing.T) {
	session := serve(t, echoMux())
	var calls sync.WaitGroup
	for i := range 50 {
		calls.Go(func() {
			sent := strings.Repeat("\xff\x00語", i*i*i)
			got, err := echo.Call(t.Context(), session, sent)
			assert.True(t, err == nil && got == sent, "call %d: %v", i, err)
		})
	}
	calls.Wait()
	awaitNoStream(t, session)
}

func TestErrors(t *testing.T) {
	session := serve(t, echoMux())
	for request, want := range map[string]error{
		"fail conflict":                  errs.Conflict,
		"fail not_found":                 fs.ErrNotExist,
		"fail approval_required":         errs.Internal,
		"fail invented":                  errs.Internal,
		"panic":                          errs.Internal,
		strings.Repeat("x", MaxResponse): errs.LimitExceeded,
	} {
		_, err := echo.Call(t.Context(), session, request)
		require.ErrorIs(t, err, want, "%.30s", request)
	}
	_, err := Info.Call(t.Context(), session, None{})
	require.ErrorContains(t, err, `no method "info"`)

	require.NoError(t, session.Close())
	<-session.Done()
	_, err = echo.Call(t.Context(), session, "")
	require.ErrorIs(t, err, ErrLost)
	require.ErrorIs(t, err, errs.Unavailable)
}

func TestLostNeedsProof(t *testing.T) {
	mux := &Mux{OnCall: func(method string) { t.Errorf("the guest counted a call of %s", method) }}
	session := serve(t, mux)
	assert.False(t, session.Lost(t.Context()))

	require.NoError(t, session.Close())
	assert.True(t, session.Lost(t.Context()))

	silent := scripted(t, nil)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	assert.False(t, silent.Lost(ctx), "a caller that gives up must not end the connection for others")
}

func TestStreamsMixMessagesAndBytes(t *testing.T) {
	session := serveStream(t, func(_ context.Context, s *Stream) error {
		data, err := io.ReadAll(s)
		_, writeErr := s.Write(data)
		return errors.Join(err, writeErr, s.Send(len(data)), errs.Corrupt.Errorf("at last"))
	})
	s, err := stream.Open(t.Context(), session, None{})
	require.NoError(t, err)
	defer s.Close()
	sent := bytes.Repeat([]byte("0123456"), 500_000)
	_, err = s.Write(sent)
	require.NoError(t, errors.Join(err, s.CloseWrite()))
	got, size := make([]byte, len(sent)), 0
	_, err = io.ReadFull(s, got)
	require.NoError(t, errors.Join(err, s.Recv(&size)))
	assert.Equal(t, sent, got[:size])
	require.ErrorIs(t, s.Recv(&size), errs.Corrupt)
	require.ErrorIs(t, s.Wait(), errs.Corrupt)
}

func TestCancelReachesAHandlerWhenBothDirectionsAreFull(t *testing.T) {
	ended := make(chan error, 2)
	session := serveStream(t, func(ctx context.Context, s *Stream) error {
		_, _ = s.Write(make([]byte, 4*streamWindow))
		ended <- ctx.Err()
		_, err := io.ReadAll(s)
		ended <- err
		return nil
	})
	ctx, cancel := context.WithCancelCause(t.Context())
	defer cancel(nil)
	s, err := stream.Open(ctx, session, None{})
	require.NoError(t, err)
	defer s.Close()
	time.AfterFunc(200*time.Millisecond, func() { cancel(context.DeadlineExceeded) })
	_, err = s.Write(make([]byte, 4*streamWindow))
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorIs(t, <-ended, context.Canceled)
	require.ErrorIs(t, <-ended, context.Canceled, "cut input must not look complete")
	awaitNoStream(t, session)
}

func TestTheAnswerToACancelNeverPassesForTheEnd(t *testing.T) {
	session := serveStream(t, func(ctx context.Context, _ *Stream) error {
		<-ctx.Done()
		return nil
	})
	var callers sync.WaitGroup
	for range 32 {
		callers.Go(func() {
			for range 50 { // in all, with their cancels, fewer than maxCalls
				ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
				s, err := stream.Open(ctx, session, None{})
				if err == nil {
					err = s.Wait()
					_ = s.Close()
				}
				if cancel(); !assert.ErrorIs(t, err, context.DeadlineExceeded) {
					return
				}
			}
		})
	}
	callers.Wait()
}

func TestAHandlerThatReturnsEarlyDoesNotBlockTheSender(t *testing.T) {
	session := serveStream(t, func(context.Context, *Stream) error { return errs.Denied.Errorf("no") })
	s, err := stream.Open(t.Context(), session, None{})
	require.NoError(t, err)
	defer s.Close()
	_, err = s.Write(make([]byte, 8*streamWindow))
	require.NoError(t, err)
	require.ErrorIs(t, s.Wait(), errs.Denied)
}

func TestCallsAreBounded(t *testing.T) {
	session := scripted(t, nil)
	var err error
	for opened := 0; err == nil; opened++ {
		require.LessOrEqual(t, opened, maxCalls)
		_, err = stream.Open(context.Background(), session, None{})
	}
	require.ErrorIs(t, err, errs.LimitExceeded)
}

func BenchmarkCall(b *testing.B) {
	session := serve(b, echoMux())
	for b.Loop() {
		_, _ = echo.Call(b.Context(), session, "hello")
	}
}
