package durable

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"time"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

const (
	// The pause between two tries to connect doubles from the first of these to the second.
	firstPause, longestPause = 100 * time.Millisecond, 3 * time.Second
	// dialTimeout bounds one try, since the network may be back long before a try in the outage fails.
	dialTimeout = 30 * time.Second
	// patience is how long into an outage [Link.Await] waits.
	patience = 20 * time.Second
)

var (
	// ErrGone is wrapped by the error of a [Redial] that has found the guest to have ended.
	ErrGone = errors.New("the sandbox is no longer running")

	errReplaced = errors.New("another connection took its place")
	errSilent   = errors.New("the connection went silent")
)

// A Redial opens another connection to the same guest. The connection outlives ctx.
type Redial func(ctx context.Context) (io.ReadWriteCloser, error)

// Dial starts a link on the host's connection to a guest. When a link ends for a known reason, reading it fails with
// errs.Unavailable.
func Dial(conn io.ReadWriteCloser, redial Redial) *Link {
	var id ID
	_, _ = rand.Read(id[:]) // It never fails.
	l := newLink(id)
	ctx, cancel := context.WithCancel(context.Background())
	l.mu.Lock()
	defer l.mu.Unlock()
	l.attach(conn, hello(helloNew, id)).answered = true // The guest has just greeted.
	l.workers.Go(func() {
		<-l.done
		cancel()
	})
	l.workers.Go(func() { l.keepConnected(ctx, redial) })
	return l
}

// keepConnected replaces each connection that is dropped or silent, until the link ends.
func (l *Link) keepConnected(ctx context.Context, redial Redial) {
	for pause := time.Duration(0); ; pause = min(max(2*pause, firstPause), longestPause) {
		if l.awaitDrop() {
			pause = 0
		}
		if poll.Sleep(ctx, pause) != nil || ctx.Err() != nil {
			return
		}
		try, cancel := context.WithTimeout(ctx, dialTimeout)
		conn, err := redial(try)
		cancel()
		l.mu.Lock()
		switch {
		case errors.Is(err, ErrGone):
			l.end(l.errGone(err))
		case err != nil:
			l.failure = err
		case l.ended:
			l.workers.Go(func() { _ = conn.Close() })
		default:
			l.attach(conn, hello(helloAgain, l.id))
		}
		l.mu.Unlock()
	}
}

// awaitDrop waits until the link has no connection, and reports whether it had one that worked.
func (l *Link) awaitDrop() (worked bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := l.via
	for l.dropIfSilent(); l.via != nil; l.dropIfSilent() {
		l.changed.Wait() // Each heartbeat wakes it.
	}
	return c != nil && c.answered
}

func (l *Link) dropIfSilent() {
	if l.via != nil && min(time.Since(l.heard), time.Since(l.via.made)) > maxSilence {
		l.drop(l.via, errSilent)
	}
}

// Await is for the host. It returns at once if the link is up or has ended. Otherwise it waits for that, and gives
// errs.Unavailable once the outage is no longer a short one. The link goes on trying.
func (l *Link) Await(ctx context.Context) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dropIfSilent() // After a sleep of this machine, the next heartbeat may be seconds away.
	if l.ended || !l.down() {
		return nil
	}
	waiting, cancel := context.WithDeadline(ctx, l.dropped.Add(patience))
	defer cancel()
	defer context.AfterFunc(waiting, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.changed.Broadcast()
	})()
	for !l.ended && l.down() {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if waiting.Err() != nil {
			return errs.Unavailable.Errorf("the sandbox's machine has been out of reach for %s (%v), so nothing was done; "+
				"what runs there goes on if the link is back within %s, so check the network and call again",
				time.Since(l.heard).Round(time.Second), l.failure, maxOutageText) //nolint:errorlint // The failure's class is not this error's.
		}
		l.changed.Wait()
	}
	return nil
}

// errGone prefers what the provider said when the connection ended, such as that the sandbox ran out of memory.
func (l *Link) errGone(found error) error {
	if errors.Is(l.cause, errs.Unavailable) {
		return errs.Unavailable.Errorf("%s (%w)", found.Error(), l.cause)
	}
	return errs.Unavailable.Errorf("%s", found.Error())
}

func (l *Link) errUnknown() error {
	return l.errGone(errors.New("the sandbox was restarted, or had stopped waiting for the link to come back"))
}

func (l *Link) errGivenUp() error {
	return errs.Unavailable.Errorf("its machine was out of reach for %s (%v), and a command that was running may not have finished; check the network, and call again",
		maxOutageText, l.failure) //nolint:errorlint // The failure's class is not this error's.
}

// HangUp ends a link in the name of a host that has died, on a new connection to its guest. It closes conn.
func HangUp(ctx context.Context, conn io.ReadWriteCloser, id ID) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if _, err := conn.Write(hello(helloHangUp, id)); err == nil {
		_, _ = conn.Read(make([]byte, 1)) // The guest closes the connection when it has acted.
	}
}
