// Package durable carries a session between a host and a guest over a network that is slow and drops connections.
//
// A [Link] outlives the connections that carry it. Each end keeps what it has sent until the other has confirmed it,
// and sends it again on the next connection, so every byte arrives once and in order. The layers above see only a
// pause. A link ends when either end closes it, or when nothing has been heard of the other for [MaxOutage].
//
// What is sent is compressed. Neither end has to trust the other: frames and memory are bounded.
package durable

import (
	"bufio"
	"errors"
	"io"
	"slices"
	"sync"
	"time"
)

const (
	// MaxOutage is how long both ends wait for a link that is down.
	MaxOutage     = 2 * time.Minute
	maxOutageText = "two minutes"

	// Each end sends a frame after each heartbeat. A connection that brings nothing for maxSilence counts as dropped.
	heartbeat  = 5 * time.Second
	maxSilence = 3 * heartbeat
	// closeTimeout is how long an end that leaves waits for the other to confirm it.
	closeTimeout = 2 * time.Second

	// maxUnconfirmed is far above what a network holds in flight.
	maxUnconfirmed = 32 << 20
	// confirmAfter is how many bytes may arrive before a frame is sent only to confirm them.
	confirmAfter = 256 << 10
	// maxBulkAhead is how many frames may wait before bulk data is held back, so that calls do not queue behind it.
	maxBulkAhead = 2
)

// An ID names a link. It is random, and only its two ends know it.
type ID [16]byte

// A Link is one end of two byte streams. Closing either of them closes the link.
type Link struct {
	// Calls is for small messages, which overtake what waits on Bulk.
	Calls, Bulk io.ReadWriteCloser

	id      ID
	lanes   [laneCount]*lane
	done    chan struct{}
	workers sync.WaitGroup

	delivering sync.Mutex // held while a frame is passed on, since an old connection may still be read

	mu      sync.Mutex
	changed sync.Cond
	via     *connection // nil while there is none
	heard   time.Time   // by the wall clock, which goes on while the machine sleeps
	dropped time.Time   // when the last connection that worked was given up
	cause   error       // and why
	failure error       // why the latest connection ended, or could not be made

	outgoing    []frame // those that the other end has not confirmed
	confirmed   uint64  // the number of outgoing[0]
	unconfirmed int     // bytes in outgoing
	received    uint64  // how many frames of data have arrived
	unreported  int     // bytes that have arrived since the last frame was sent
	reportDue   bool

	leaving, saidGoodbye, peerLeft, peerLeftFirst, ended bool
}

// A connection is one of those that carry a link in turn.
type connection struct {
	io.ReadWriteCloser
	made     time.Time
	next     uint64 // the number of the next frame to send on it
	answered bool   // the other end has sent a frame on it
	gone     chan struct{}
}

func newLink(id ID) *Link {
	l := &Link{id: id, done: make(chan struct{}), heard: wallClock()}
	l.changed.L = &l.mu
	for i := range l.lanes {
		r, w := io.Pipe()
		l.lanes[i] = &lane{link: l, number: byte(i), PipeReader: r, arrived: w}
	}
	l.Calls, l.Bulk = l.lanes[laneCalls], l.lanes[laneBulk]
	l.workers.Go(l.keepTime)
	return l
}

func wallClock() time.Time { return time.Now().Round(0) }

// ID returns the link's name, for [HangUp].
func (l *Link) ID() ID { return l.id }

// Done is closed when the link has ended.
func (l *Link) Done() <-chan struct{} { return l.done }

// Down reports whether the other end is out of reach now.
func (l *Link) Down() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.down()
}

// PeerLeftFirst reports whether the other end closed the link. Only then is all that it wrote known to have arrived.
func (l *Link) PeerLeftFirst() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.peerLeftFirst
}

func (l *Link) down() bool {
	return l.via == nil || !l.via.answered || time.Since(l.heard) > maxSilence
}

// Close sends what has been written, tells the other end, and waits briefly for its answer. It can be repeated.
func (l *Link) Close() error {
	for _, lane := range l.lanes {
		_ = lane.arrived.Close() // A frame that nobody reads must not hold up the answer.
	}
	l.mu.Lock()
	l.leave()
	l.mu.Unlock()
	l.workers.Wait()
	return nil
}

// The methods from here to keepTime need l.mu.

func (l *Link) leave() {
	if l.via == nil {
		l.end(io.EOF)
	}
	if l.leaving || l.ended {
		return
	}
	l.leaving = true
	l.changed.Broadcast()
	l.workers.Go(func() {
		select {
		case <-l.done:
		case <-time.After(closeTimeout):
			l.mu.Lock()
			defer l.mu.Unlock()
			l.end(io.EOF)
		}
	})
}

// end makes reading fail with cause.
func (l *Link) end(cause error) {
	if l.ended {
		return
	}
	l.ended, l.outgoing = true, nil
	l.drop(l.via, cause)
	for _, lane := range l.lanes {
		lane.arrived.CloseWithError(cause)
	}
	close(l.done)
	l.changed.Broadcast()
}

// attach makes conn carry the link, in place of any other connection. Greeting is written first.
func (l *Link) attach(conn io.ReadWriteCloser, greeting []byte) *connection {
	l.drop(l.via, errReplaced)
	c := &connection{ReadWriteCloser: conn, made: wallClock(), gone: make(chan struct{})}
	l.via, l.reportDue = c, true
	l.workers.Go(func() {
		err := l.receive(c)
		l.mu.Lock()
		defer l.mu.Unlock()
		if errors.Is(err, errBroken) {
			l.end(err)
		}
		l.drop(c, err)
	})
	// After a failed write the reader reports the end, once it has what the other end sent last.
	l.workers.Go(func() { _ = l.send(c, greeting) })
	return c
}

// drop closes a connection, unless another has replaced it.
func (l *Link) drop(c *connection, cause error) {
	if c == nil || c != l.via {
		return
	}
	l.via, l.failure = nil, cause
	if c.answered {
		l.dropped, l.cause = time.Now(), cause
	}
	l.workers.Go(func() {
		defer close(c.gone)
		_ = c.Close() // It may wait for a program to exit.
	})
	if l.leaving {
		l.end(io.EOF)
	}
	l.changed.Broadcast()
}

// keepTime sends the heartbeats, and ends a link that has been down for too long.
func (l *Link) keepTime() {
	ticker := time.NewTicker(heartbeat)
	defer ticker.Stop()
	// The beats are counted, so that an end which was suspended itself still gives the other a chance.
	for beats, heard := 0, (time.Time{}); ; beats++ {
		select {
		case <-ticker.C:
		case <-l.done:
			return
		}
		l.mu.Lock()
		if !l.heard.Equal(heard) {
			beats, heard = 0, l.heard
		}
		if time.Duration(beats)*heartbeat >= MaxOutage {
			l.end(l.errGivenUp())
		}
		l.reportDue = true
		l.changed.Broadcast()
		l.mu.Unlock()
	}
}

// send writes frames to a connection until it is dropped. It starts with a report, which shows at once that the
// connection works, and goes on with all that is unconfirmed.
func (l *Link) send(c *connection, buffer []byte) error {
	for first := true; ; first = false {
		l.mu.Lock()
		for l.via == c && l.unsent() == 0 && !l.reportDue && !l.leaving {
			l.changed.Wait()
		}
		if l.via != c {
			l.mu.Unlock()
			return nil
		}
		next := frame{kind: kindReport}
		if unsent := l.unsent(); unsent > 0 && !l.peerLeft && !first {
			next = l.outgoing[len(l.outgoing)-unsent]
			c.next = next.number + 1
			l.changed.Broadcast()
		} else if l.leaving && !first {
			next.kind = kindGoodbye
		}
		next.received, l.unreported, l.reportDue = l.received, 0, false
		l.mu.Unlock()

		buffer = next.append(buffer)
		_, err := c.Write(buffer)
		if next.kind == kindGoodbye {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.saidGoodbye = true
			if l.peerLeft {
				l.end(io.EOF)
			}
			return err
		}
		if err != nil {
			return err
		}
		buffer = buffer[:0]
		if next.kind == kindReport {
			buffer = nil // An idle link keeps no large buffer.
		}
	}
}

// unsent returns how many frames the present connection has not carried. It needs l.mu.
func (l *Link) unsent() int {
	if l.via == nil || l.via.next < l.confirmed {
		return len(l.outgoing)
	}
	return len(l.outgoing) - int(l.via.next-l.confirmed)
}

// receive passes on the frames of a connection, and returns why it ended.
func (l *Link) receive(c *connection) error {
	frames := frameReader{from: bufio.NewReader(noting{c, l})}
	for {
		f, err := frames.next()
		if err == nil {
			err = l.take(c, f)
		}
		if err != nil {
			return err
		}
	}
}

func (l *Link) take(c *connection, f frame) error {
	l.delivering.Lock()
	defer l.delivering.Unlock()
	isNew, err := l.account(c, f)
	if isNew {
		_, _ = l.lanes[f.lane].arrived.Write(f.payload) // It fails only when the link is being closed.
	}
	return err
}

// account acts on a frame's header, and reports whether the frame has data that has not arrived before.
func (l *Link) account(c *connection, f frame) (isNew bool, _ error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.via != c {
		return false, errReplaced
	}
	if f.received > l.confirmed+uint64(len(l.outgoing)) || f.kind == kindData && f.number > l.received {
		return false, errBroken
	}
	if f.received > l.confirmed {
		count := int(f.received - l.confirmed)
		for _, sent := range l.outgoing[:count] {
			l.unconfirmed -= headerSize + len(sent.payload)
		}
		l.outgoing, l.confirmed = slices.Delete(l.outgoing, 0, count), f.received
		l.changed.Broadcast()
	}
	if !c.answered {
		c.answered = true
		l.changed.Broadcast()
	}
	switch {
	case f.kind == kindUnknown:
		l.end(l.errUnknown())
	case f.kind == kindGoodbye && l.saidGoodbye:
		l.end(io.EOF)
	case f.kind == kindGoodbye:
		l.peerLeft, l.peerLeftFirst = true, !l.leaving
		l.leave()
	case f.kind == kindData && f.number == l.received:
		l.received++
		l.unreported += len(f.payload)
		if l.unreported >= confirmAfter {
			l.reportDue = true
			l.changed.Broadcast()
		}
		return true, nil
	}
	return false, nil
}

// noting notes when bytes arrive. On a slow network a whole frame may take longer than maxSilence.
type noting struct {
	from io.Reader
	link *Link
}

func (r noting) Read(p []byte) (int, error) {
	n, err := r.from.Read(p)
	if n > 0 {
		r.link.mu.Lock()
		defer r.link.mu.Unlock()
		r.link.heard = wallClock()
	}
	return n, err
}

// A lane is one of a link's two streams.
type lane struct {
	*io.PipeReader
	link    *Link
	number  byte
	arrived *io.PipeWriter
}

func (s *lane) Close() error { return s.link.Close() }

// Write waits while too much is on its way. It compresses best what it is given in large pieces.
func (s *lane) Write(p []byte) (written int, _ error) {
	for block := range slices.Chunk(p, maxBlock) {
		if !s.link.enqueue(dataFrame(s.number, block)) {
			return written, io.ErrClosedPipe
		}
		written += len(block)
	}
	return written, nil
}

// enqueue reports false if the link takes no more.
func (l *Link) enqueue(f frame) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.leaving && !l.ended && (l.unconfirmed > maxUnconfirmed || f.lane == laneBulk && l.unsent() >= maxBulkAhead) {
		l.changed.Wait()
	}
	if l.leaving || l.ended {
		return false
	}
	f.number = l.confirmed + uint64(len(l.outgoing))
	l.outgoing, l.unconfirmed = append(l.outgoing, f), l.unconfirmed+headerSize+len(f.payload)
	l.changed.Broadcast()
	return true
}
