package folder

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// workers is how many goroutines share a scan or a copy. More would only queue on the file system.
func workers() int { return min(runtime.GOMAXPROCS(0), 8) }

// A crew keeps that many goroutines busy on a tree, however lopsided it is.
type crew struct{ idle atomic.Int64 }

func newCrew() *crew {
	c := &crew{}
	c.idle.Store(int64(workers() - 1))
	return c
}

// A shift is the work that one folder hands out.
type shift struct {
	group  sync.WaitGroup
	shared bool
}

// hire reports whether a worker is idle. If so, the caller must give it work.
func (c *crew) hire() bool {
	idle := c.idle.Load()
	return idle > 0 && c.idle.CompareAndSwap(idle, idle-1)
}

// give runs work on a worker that was hired.
func (c *crew) give(s *shift, work func()) {
	s.shared = true
	s.group.Go(func() {
		work()
		c.idle.Add(1)
	})
}

// wait ends a shift. The caller counts as idle meanwhile, so that what it handed out can be split again.
func (c *crew) wait(s *shift) {
	if s.shared {
		c.idle.Add(1)
		s.group.Wait()
		c.idle.Add(-1)
	}
}
