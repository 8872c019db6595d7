package guest

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"
)

const (
	// exitDelay is how long a guest that does not linger outlives its last connection.
	exitDelay = 3 * time.Second
	// firstConnectionTimeout is longer, because an engine has to start a relay first.
	firstConnectionTimeout = time.Minute
)

// connections tracks the connected hosts, and ends the guest when it has been without any for long enough.
type connections struct {
	mu       sync.Mutex
	peers    map[net.Conn]int // the process at the other end, if it is a relay
	linger   bool
	lastCall time.Time
	exitAt   time.Time
	timer    *time.Timer
}

func newConnections(linger bool, exit func()) *connections {
	c := &connections{peers: map[net.Conn]int{}, linger: linger, lastCall: time.Now(), exitAt: time.Now().Add(firstConnectionTimeout)}
	c.timer = time.AfterFunc(firstConnectionTimeout, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(c.peers) == 0 && !c.linger {
			exit()
		}
	})
	return c
}

func (c *connections) close() { c.timer.Stop() }

// add fails if ctx has ended. It checks that under the lock, so that the timer cannot end the guest in between.
func (c *connections) add(ctx context.Context, conn net.Conn, peer int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ctx.Err() != nil {
		return errors.New("the sandbox is stopping")
	}
	c.peers[conn] = peer
	return nil
}

// remove postpones the exit only if there was a call since conn was opened. [wire.Info] is no call, so that polling
// a sandbox's status does not keep it running.
func (c *connections) remove(conn net.Conn, opened time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.peers, conn)
	if end := time.Now().Add(exitDelay); c.lastCall.After(opened) || end.Before(c.exitAt) {
		c.exitAt = end
	}
	c.timer.Reset(time.Until(c.exitAt))
}

func (c *connections) noteCall() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastCall = time.Now()
}

func (c *connections) setLinger(linger bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.linger = linger
}

func (c *connections) state() (count int, linger bool, lastCall time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.peers), c.linger, c.lastCall
}

// relays returns the process ids of the relays.
func (c *connections) relays() map[int]bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	pids := map[int]bool{}
	for _, pid := range c.peers {
		pids[pid] = true
	}
	return pids
}
