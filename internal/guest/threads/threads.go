// Package threads keeps the guest to the threads that it made at its start.
//
// The Go runtime wants a thread for each goroutine that is in a system call, even one that never waits
// but has lost its CPU. It crashes if it cannot have one, as when commands hold every PID. So work of
// which there can be any amount at once makes its system calls in a [Lane].
package threads

import (
	"runtime"
	"sync"
)

const (
	minDisk, maxDisk = 2, 4
	quickWidth       = 2

	// single counts what runs one at a time outside a lane: the network poller, a fork, the reaper, and
	// the watcher or a listener.
	single = 4
)

// The lanes belong to the process, as its threads do.
var (
	// Disk is for calls that may wait for a disk.
	Disk = make(Lane, maxDisk)
	// Quick is for calls on pipes, sockets and /proc.
	Quick = make(Lane, quickWidth)
)

// A Lane lets a few goroutines in at a time, in the order in which they came. One that is inside must
// not enter again, nor wait for the host or a command: see [Lane.Aside].
type Lane chan struct{}

// Enter waits for a turn.
func (l Lane) Enter() { l <- struct{}{} }

// Leave ends a turn.
func (l Lane) Leave() { <-l }

// Do runs work in a turn.
func (l Lane) Do(work func()) {
	l.Enter()
	defer l.Leave()
	work()
}

// Aside gives up the caller's turn while wait runs.
func (l Lane) Aside(wait func()) {
	l.Leave()
	defer l.Enter()
	wait()
}

// Yield lets those who wait go first. Long work calls it between its steps.
func (l Lane) Yield() { l.Aside(func() {}) }

// Fit limits the runtime to procs CPUs, and makes all the threads that a guest then needs. No lane may be in use.
func Fit(procs int) {
	runtime.GOMAXPROCS(procs)
	Disk = make(Lane, min(max(procs, minDisk), maxDisk))
	scanners := procs
	Reserve(procs + scanners + cap(Disk) + cap(Quick) + single)
}

// Reserve has the runtime make threads now. It keeps idle ones for good.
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
