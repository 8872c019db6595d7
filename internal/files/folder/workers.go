package folder

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// workers is how many goroutines share a scan or a copy. More would only queue on the file system.
func workers() int { return min(runtime.GOMAXPROCS(0), 8) }

// A workerPool keeps that many goroutines busy on a tree, however unbalanced it is: a subfolder goes to another
// goroutine whenever one is idle, and is otherwise handled in place.
type workerPool struct{ idle atomic.Int64 }

func newWorkerPool() *workerPool {
	p := &workerPool{}
	p.idle.Store(int64(workers() - 1))
	return p
}

// A taskGroup is the work that one folder has given to other goroutines.
type taskGroup struct {
	group  sync.WaitGroup
	shared bool
}

// reserve takes an idle worker, and reports whether there was one. If so, the caller must call start.
func (p *workerPool) reserve() bool {
	idle := p.idle.Load()
	return idle > 0 && p.idle.CompareAndSwap(idle, idle-1)
}

// start runs work on a worker that was reserved.
func (p *workerPool) start(g *taskGroup, work func()) {
	g.shared = true
	g.group.Go(func() {
		work()
		p.idle.Add(1)
	})
}

// wait waits for a group's work. The caller counts as an idle worker meanwhile, so that this work can be split
// further.
func (p *workerPool) wait(g *taskGroup) {
	if g.shared {
		p.idle.Add(1)
		g.group.Wait()
		p.idle.Add(-1)
	}
}
