package hostcmd

import (
	"context"
	"errors"
	"net"
	"os/exec"
	"strings"
	"time"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	// maxErrorText is how much an error quotes of a program's standard error.
	maxErrorText = 2000

	maxStderr = 64 << 10
	// exitTimeout is how long a program has to exit once its stream has ended.
	exitTimeout = time.Second
)

// A Stream is the standard input and output of a program, such as ssh. If the program fails, Read and Write give
// errs.Unavailable with an [ExitError].
type Stream struct {
	net.Conn
	stop    context.CancelFunc
	ended   chan struct{}
	failure error // set before ended is closed
}

// An ExitError says how a program failed.
type ExitError struct {
	Code   int    // -1 if a signal ended it
	Stderr string // the last of it, on one line
	cause  error
}

// NewExitError describes the error of a command's Wait or Run.
func NewExitError(err error, stderr string) *ExitError {
	lines := strings.FieldsFunc(text.Tail(stderr, maxErrorText), func(r rune) bool { return r == '\n' || r == '\r' })
	failure := &ExitError{Code: -1, Stderr: text.Line(strings.Join(lines, "; ")), cause: err}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		failure.Code = exit.ExitCode()
	}
	return failure
}

func (e *ExitError) Error() string {
	if e.Stderr == "" {
		return e.cause.Error()
	}
	return e.Stderr + " (" + e.cause.Error() + ")"
}

// Start runs the command that build returns. The context that build gets ends with [Stream.Abort].
func Start(build func(context.Context) *exec.Cmd) (*Stream, error) {
	conn, theirs, err := SocketPair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	ctx, stop := context.WithCancel(context.Background())
	cmd, stderr := build(ctx), &text.HeadWriter{Limit: maxStderr}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = theirs, theirs, stderr
	if err := cmd.Start(); err != nil {
		stop()
		return nil, errors.Join(err, conn.Close())
	}
	s := &Stream{Conn: conn, stop: stop, ended: make(chan struct{})}
	go func() {
		defer close(s.ended)
		if err := cmd.Wait(); err != nil && ctx.Err() == nil && !errors.Is(err, exec.ErrWaitDelay) {
			s.failure = errs.Unavailable.Errorf("%w", NewExitError(err, stderr.String()))
		}
	}()
	return s, nil
}

func (s *Stream) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	return n, s.explain(err)
}

func (s *Stream) Write(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	return n, s.explain(err)
}

// explain replaces a bare end of the stream with the program's failure, if it has one.
func (s *Stream) explain(err error) error {
	if err == nil || errors.Is(err, net.ErrClosed) {
		return err
	}
	select {
	case <-s.ended:
		if s.failure != nil {
			return s.failure
		}
	case <-time.After(exitTimeout):
	}
	return err
}

// CloseWrite ends the program's input.
func (s *Stream) CloseWrite() error { return s.Conn.(*net.UnixConn).CloseWrite() }

// Close gives the program a moment to pass on what was written and to exit, and then aborts it. It can be repeated.
func (s *Stream) Close() error {
	_ = s.Conn.Close() // It fails only if it is closed already.
	select {
	case <-s.ended:
	case <-time.After(exitTimeout):
	}
	s.Abort()
	return nil
}

// Abort closes the stream, stops the program at once, and waits until it has ended.
func (s *Stream) Abort() {
	s.stop()
	_ = s.Conn.Close()
	<-s.ended
}
