package wire

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/support/errs"
)

const (
	// maxQueued is far above what flow control lets an honest peer leave unread.
	maxQueued    = 64 << 20
	maxIdleQueue = 1 << 20
	flushTimeout = time.Second
)

// A link is a connection whose Write never blocks. yamux cannot cancel a write, so a peer that stops
// reading would otherwise hold calls past their contexts. Queueing also joins small writes into one.
type link struct {
	*bufio.Reader
	conn   io.ReadWriteCloser
	wake   chan struct{}
	closed chan struct{}
	close  func() error

	mu      sync.Mutex
	queue   []byte
	waiters []chan struct{} // closed once the queue, as it is now, has been written
	failed  bool
}

func newLink(conn io.ReadWriteCloser) *link {
	l := &link{Reader: bufio.NewReader(conn), conn: conn, wake: make(chan struct{}, 1), closed: make(chan struct{})}
	l.close = sync.OnceValue(func() error {
		close(l.closed)
		return conn.Close()
	})
	go l.send()
	return l
}

func (l *link) Close() error { return l.close() }

func (l *link) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.queue)+len(p) > maxQueued {
		return 0, errors.New("the peer has stopped reading")
	}
	if !l.failed {
		l.queue = append(l.queue, p...)
		l.signal()
	}
	return len(p), nil
}

func (l *link) signal() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// flush waits briefly for what was written to leave.
func (l *link) flush() {
	sent := make(chan struct{})
	l.mu.Lock()
	l.waiters = append(l.waiters, sent)
	l.mu.Unlock()
	l.signal()
	select {
	case <-sent:
	case <-l.closed:
	case <-time.After(flushTimeout):
	}
}

// send runs until Close. A failed write does not close the link: the reading side reports the end, after it has
// received what the peer sent last.
func (l *link) send() {
	var batch []byte
	for {
		select {
		case <-l.wake:
		case <-l.closed:
			return
		}
		l.mu.Lock()
		batch, l.queue = l.queue, batch[:0]
		waiters := l.waiters
		l.waiters = nil
		l.mu.Unlock()
		if len(batch) > 0 {
			if _, err := l.conn.Write(batch); err != nil {
				l.mu.Lock()
				l.failed, l.queue = true, nil
				l.mu.Unlock()
			}
		}
		for _, sent := range waiters {
			close(sent)
		}
		if cap(batch) > maxIdleQueue {
			batch = nil
		}
	}
}

// From yamux's specification.
const (
	muxHeaderSize = 12
	muxTypeData   = 0
	muxFlagSYN    = 1
)

// A guardedLink shields yamux from a hostile guest. It ends the connection when the guest opens a stream
// or sends a ping, since each would cost memory or a goroutine without limit. And it hands over only whole
// frames, since yamux locks a stream while it waits for the rest of one.
type guardedLink struct {
	*link
	frame  []byte
	unread []byte
	cause  atomic.Pointer[error] // of the end, if the provider knew one
}

func (g *guardedLink) Read(p []byte) (int, error) {
	if len(g.unread) == 0 {
		if err := g.readFrame(); err != nil {
			if errors.Is(err, errs.Unavailable) {
				g.cause.Store(&err)
			}
			return 0, err
		}
	}
	n := copy(p, g.unread)
	g.unread = g.unread[n:]
	return n, nil
}

func (g *guardedLink) readFrame() error {
	header, err := g.Peek(muxHeaderSize)
	if err != nil {
		return err
	}
	var length uint32
	if header[1] == muxTypeData {
		length = binary.BigEndian.Uint32(header[8:])
	}
	if binary.BigEndian.Uint16(header[2:])&muxFlagSYN != 0 || length > streamWindow {
		return errors.New("the guest sent a frame that it may not")
	}
	size := muxHeaderSize + int(length)
	g.frame = slices.Grow(g.frame[:0], size)[:size]
	if _, err := io.ReadFull(g.link, g.frame); err != nil {
		return err
	}
	g.unread = g.frame
	return nil
}
