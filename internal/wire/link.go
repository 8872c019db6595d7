package wire

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"time"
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

// send runs until Close. After a failed write the reading side reports the end, so that the peer's
// last words still arrive.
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

// A guardedLink ends the connection when the guest opens a stream or sends a ping. yamux would spend
// memory or a goroutine on each, without limit.
type guardedLink struct {
	*link
	left int64 // bytes of the current frame that are still to come
}

func (g *guardedLink) Read(p []byte) (int, error) {
	if g.left == 0 {
		header, err := g.Peek(muxHeaderSize)
		if err != nil {
			return 0, err
		}
		if binary.BigEndian.Uint16(header[2:])&muxFlagSYN != 0 {
			return 0, net.ErrClosed
		}
		g.left = muxHeaderSize
		if header[1] == muxTypeData {
			g.left += int64(binary.BigEndian.Uint32(header[8:]))
		}
	}
	n, err := g.link.Read(p[:min(int64(len(p)), g.left)])
	g.left -= int64(n)
	return n, err
}
