// Package threads keeps the guest to the threads that it made at its start.
//
// The Go runtime needs a thread for each goroutine that is in a system call, even one that does not block but has been
// preempted. It crashes if it cannot make one, as when commands have used up the PID limit. So work that may run any
// number of times at once makes its system calls while it holds a slot of a [Limiter].
package threads

import (
	"cmp"
	"errors"
	"io"
	"runtime"
	"sync"
	"syscall"
)

const (
	minDisk, maxDisk = 2, 4
	quickSlots       = 2

	// otherThreads counts the jobs that run one at a time without a slot: the network poller, a fork, the reaper, and
	// the watcher or a listener.
	otherThreads = 4
)

// The limiters belong to the process, as its threads do.
var (
	// Disk is for calls that may wait for a disk.
	Disk = make(Limiter, maxDisk)
	// Quick is for calls on pipes, sockets and /proc.
	Quick = make(Limiter, quickSlots)
)

// A Limiter is a semaphore that gives out its slots in the order of the requests. A goroutine that holds a slot must
// not ask for another, nor wait for the host or a command: see [Limiter.Without].
type Limiter chan struct{}

// Enter waits for a slot.
func (l Limiter) Enter() { l <- struct{}{} }

// Leave releases the slot.
func (l Limiter) Leave() { <-l }

// Do runs work while it holds a slot.
func (l Limiter) Do(work func()) {
	l.Enter()
	defer l.Leave()
	work()
}

// Without releases the caller's slot while wait runs.
func (l Limiter) Without(wait func()) {
	l.Leave()
	defer l.Enter()
	wait()
}

// Yield lets those who wait go first. Long work calls it between its steps.
func (l Limiter) Yield() { l.Without(func() {}) }

// Fit limits the runtime to procs CPUs, and makes all the threads that a guest then needs. No limiter may be in use.
func Fit(procs int) {
	runtime.GOMAXPROCS(procs)
	Disk = make(Limiter, min(max(procs, minDisk), maxDisk))
	scanners := procs
	Reserve(procs + scanners + cap(Disk) + cap(Quick) + otherThreads)
}

// Reserve has the runtime make threads now. It never ends an idle thread.
func Reserve(count int) {
	var locked, finished sync.WaitGroup
	locked.Add(count)
	for range count {
		finished.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait()
		})
	}
	finished.Wait()
}

// A Pollable is a pipe, terminal or socket in non-blocking mode.
type Pollable interface {
	syscall.Conn
	io.Closer
}

// Polled returns a conn whose reads and writes each take a slot of [Quick]. It holds none while it waits for the
// descriptor, and it honours deadlines. Do not hold a slot while closing it: closing waits for a call that may be
// waiting for a slot.
func Polled(conn Pollable) io.ReadWriteCloser { return polled{conn} }

type polled struct{ Pollable }

func (c polled) Read(p []byte) (int, error) {
	n, err := c.once(syscall.RawConn.Read, syscall.Read, p)
	if n == 0 && err == nil && len(p) > 0 {
		err = io.EOF
	}
	return n, err
}

func (c polled) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		var n int
		n, err = c.once(syscall.RawConn.Write, syscall.Write, p[written:])
		written += n
	}
	return written, err
}

// once makes one call, as soon as the descriptor is ready for it.
func (c polled) once(await func(syscall.RawConn, func(uintptr) bool) error, call func(int, []byte) (int, error), p []byte) (n int, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	waitErr := await(raw, func(fd uintptr) bool {
		Quick.Enter()
		defer Quick.Leave()
		for n, err = call(int(fd), p); errors.Is(err, syscall.EINTR); {
			n, err = call(int(fd), p)
		}
		return !errors.Is(err, syscall.EAGAIN)
	})
	return max(n, 0), cmp.Or(waitErr, err)
}
