// Package wire is the protocol between the host and the guest in a sandbox.
//
// One byte stream carries any number of calls at once, each on a yamux stream of its own. Only the
// host makes calls. It need not trust the guest: messages are bounded, a guest cannot open a stream,
// and no call outlasts its context. What a message says is for the caller to check.
//
// An error keeps its [errs.Class] across the wire. Strings may hold any bytes.
package wire

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/yamux"

	"sandbox-mcp/internal/guest/wire/durable"
	"sandbox-mcp/internal/support/errs"
)

// Version is the protocol's version. Host and guest must have the same.
const Version = 2

const (
	greetingPrefix = "sandbox-mcp wire "
	maxGreeting    = 400 // room for a line of an engine's complaint in its place
	maxCalls       = 4096
	streamWindow   = 512 << 10
	pingTimeout    = time.Minute
)

var (
	// ErrLost is wrapped by the errors of calls whose connection ended. Their class is errs.Unavailable.
	ErrLost = errors.New("the connection to the sandbox was lost")

	// ErrVersion is wrapped by the error of a handshake between two versions.
	ErrVersion = errors.New("protocol version mismatch")
)

// A Session is the host's end of a connection to a guest. It is safe for concurrent use.
type Session struct {
	mux     *yamux.Session
	link    *guardedLink
	opening sync.Mutex

	// These are set by [ConnectRemote].
	remote *durable.Link
	bulk   *Session

	ending sync.WaitGroup // see [Session.OnEnd]
}

// Connect shakes hands with the guest at the other end of conn. The session outlives ctx, and owns conn
// even on failure. Closing conn must interrupt its Read and Write. If Read fails with errs.Unavailable,
// calls give that as the cause of their loss.
func Connect(ctx context.Context, conn io.ReadWriteCloser) (*Session, error) {
	if err := handshake(ctx, conn); err != nil {
		return nil, err
	}
	config := muxConfig(streamWindow)
	config.ConnectionWriteTimeout = pingTimeout
	return newSession(conn, config), nil
}

func newSession(conn io.ReadWriteCloser, config *yamux.Config) *Session {
	guarded := &guardedLink{link: newLink(conn, config.MaxStreamWindowSize), window: config.MaxStreamWindowSize}
	mux, _ := yamux.Client(guarded, config) // It fails only for a configuration that is not valid.
	return &Session{mux: mux, link: guarded}
}

// OnEnd calls ended once the connection has ended. [Session.Close] waits for it.
func (s *Session) OnEnd(ended func()) {
	s.ending.Go(func() {
		<-s.Done()
		ended()
	})
}

// Done is closed when the connection has ended, for any reason.
func (s *Session) Done() <-chan struct{} { return s.mux.CloseChan() }

// heardAll reports whether the guest ended the session, and all that it had sent arrived.
func (s *Session) heardAll() bool {
	if s.remote != nil {
		return s.remote.PeerLeftFirst()
	}
	return s.link.drained.Load()
}

// Lost reports whether the connection is dead, by a round trip that the guest does not count as a call. It is false if
// ctx ends first.
func (s *Session) Lost(ctx context.Context) bool {
	answer := make(chan error, 1)
	go func() {
		_, err := s.mux.Ping()
		answer <- err
	}()
	select {
	case err := <-answer:
		return err != nil
	case <-ctx.Done():
		return false
	}
}

// Close ends the connection and every call on it. It can be repeated.
func (s *Session) Close() error {
	// From the start of yamux's own Close until its reader has stopped, every waiting call spins. So the reader is
	// stopped first, and then closes the rest.
	_ = s.link.Close() // The connection is over either way.
	<-s.mux.CloseChan()
	if s.bulk != nil {
		_ = s.bulk.Close()
	}
	s.ending.Wait()
	return s.mux.Close()
}

// openStream never blocks: yamux would wait, without a context, once its backlog is full.
func (s *Session) openStream(limit int) (*yamux.Stream, error) {
	s.opening.Lock()
	defer s.opening.Unlock()
	if !s.mux.IsClosed() && s.mux.NumStreams() >= limit {
		return nil, errs.LimitExceeded.Errorf("%d calls to the sandbox are under way; wait for some to end", limit)
	}
	raw, err := s.mux.OpenStream()
	if err != nil {
		return nil, s.link.lost()
	}
	return raw, nil
}

// lost returns the error for a connection that has ended. On the guest's end, g is nil.
func (g *guardedLink) lost() error {
	if g != nil && g.cause.Load() != nil {
		return errs.Unavailable.Errorf("%w: %w", ErrLost, *g.cause.Load())
	}
	return errs.Unavailable.Errorf("%w; try again", ErrLost)
}

func muxConfig(window uint32) *yamux.Config {
	config := yamux.DefaultConfig()
	config.AcceptBacklog = 2 * maxCalls // each call may be followed by its cancellation
	config.MaxStreamWindowSize = window
	config.ConnectionWriteTimeout = time.Hour // A link's writes never block, and its peer may be suspended or out of reach.
	config.StreamOpenTimeout = 0
	config.LogOutput = io.Discard
	return config
}

// handshake exchanges one line of text, whose form no version may change. It reads nothing beyond that line, and closes
// conn on failure.
func handshake(ctx context.Context, conn io.ReadWriteCloser) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	written := make(chan struct{})
	go func() {
		defer close(written)
		_, _ = fmt.Fprintf(conn, "%s%d\n", greetingPrefix, Version) // A dead connection shows in the read.
	}()
	err := checkGreeting(readLine(conn))
	if err == nil {
		<-written
	}
	if !stop() {
		err = errs.Unavailable.Errorf("the sandbox did not answer: %w", context.Cause(ctx))
	}
	if err != nil {
		select { // The other end can explain a mismatch only if it has the greeting.
		case <-written:
		case <-time.After(flushTimeout):
		}
		_ = conn.Close()
	}
	return err
}

func readLine(r io.Reader) (string, error) {
	var line []byte
	var b [1]byte
	for len(line) < maxGreeting {
		if _, err := io.ReadFull(r, b[:]); err != nil {
			return string(line), err
		}
		if b[0] == '\n' {
			break
		}
		line = append(line, b[0])
	}
	return string(line), nil
}

func checkGreeting(line string, readErr error) error {
	if line == "" && readErr != nil {
		return errs.Unavailable.Errorf("%w before its guest answered: %w", ErrLost, readErr)
	}
	number, ok := strings.CutPrefix(line, greetingPrefix)
	version, err := strconv.Atoi(number)
	if !ok || err != nil {
		return errs.Unavailable.Errorf("the sandbox's guest did not start; in its place came %q", line)
	}
	if version != Version {
		return errs.Unavailable.Errorf("%w: the sandbox speaks version %d and this program %d; "+
			"run `sandbox-mcp stop`, and the next call starts it with this version (a pod from its newest checkpoint)", ErrVersion, version, Version)
	}
	return nil
}
