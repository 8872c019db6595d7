package onhost

import (
	"io"
	"os"
	"sync"
	"time"
)

// spareTimeout is how long a spare waits for an environment.
const spareTimeout = 30 * time.Second

// children owns the processes that one provider started.
//
// Half of a guest's start is the start of the program itself, which does not depend on the environment. So a provider
// keeps one spare process ready. It does so only from its second start on, so that a one-off command does not pay for
// it.
type children struct {
	mutex      sync.Mutex
	guests     map[*child]struct{}
	starts     int
	spare      *spare
	wanted     bool // a spare is on its way, or there
	closed     bool
	goroutines sync.WaitGroup
}

type spare struct {
	*child
	mounts string // the host's mount table at its start; its namespace does not see later changes
	taken  chan struct{}
}

func mountTable() string {
	table, _ := os.ReadFile("/proc/self/mountinfo") // Only Linux has one, or needs one.
	return string(table)
}

// adopt reaps a guest when it exits. Waiting for its control socket to close blocks no thread.
func (c *children) adopt(guest *child, driver Driver) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.guests == nil {
		c.guests = map[*child]struct{}{}
	}
	c.guests[guest] = struct{}{}
	c.goroutines.Go(func() {
		if _, err := io.Copy(io.Discard, guest.control); err == nil {
			_ = guest.cmd.Wait()
		} else {
			_ = guest.cmd.Process.Release()
		}
		_ = guest.control.Close()
		c.mutex.Lock()
		defer c.mutex.Unlock()
		delete(c.guests, guest)
	})
	c.starts++
	if c.starts > 1 && !c.wanted {
		c.wanted = true
		c.goroutines.Go(func() { c.keepSpare(driver) })
	}
}

// keepSpare starts a spare, and ends it unless it is taken in time.
func (c *children) keepSpare(driver Driver) {
	s := &spare{mounts: mountTable(), taken: make(chan struct{})}
	s.child, _ = spawn(driver) // The next start meets the same error, and reports it.
	c.mutex.Lock()
	offered := s.child != nil && !c.closed
	c.wanted = offered
	if offered {
		c.spare = s
	}
	c.mutex.Unlock()
	if offered {
		select {
		case <-s.taken:
			return
		case <-time.After(spareTimeout):
			s = c.withdraw(s)
		}
	}
	if s != nil && s.child != nil {
		s.kill()
	}
}

// withdraw removes the spare and returns it. It returns nil if there is none, or if expected is set and is another.
func (c *children) withdraw(expected *spare) *spare {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	s := c.spare
	if s == nil || expected != nil && s != expected {
		return nil
	}
	c.spare, c.wanted = nil, false
	close(s.taken)
	return s
}

// takeSpare returns nil unless there is a spare that is as good as a new process.
func (c *children) takeSpare() *child {
	s := c.withdraw(nil)
	if s == nil {
		return nil
	}
	if s.mounts != mountTable() || !s.silent() {
		s.kill()
		return nil
	}
	return s.child
}

// close leaves the guests that still run to whatever adopts them when this process exits.
func (c *children) close() {
	c.mutex.Lock()
	c.closed = true
	for guest := range c.guests {
		_ = guest.control.Close()
	}
	c.mutex.Unlock()
	if s := c.withdraw(nil); s != nil {
		s.kill()
	}
	c.goroutines.Wait()
}
