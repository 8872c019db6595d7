package onhost

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/support/errs"
)

const (
	aliveFile = "alive"

	// pollInterval paces the waits for which the system has no event that a context can interrupt.
	pollInterval = 2 * time.Millisecond
)

// A Process is a running guest, which need not be a child of this process.
type Process struct {
	process *os.Process
	exit    exitWatch
}

// lockHolder returns the process that holds the environment's lock. Its id is 0 if it runs in a PID
// namespace that this process cannot see.
func lockHolder(folder Folder) (pid int, held bool) {
	file, err := os.Open(folder.Path(aliveFile))
	if err != nil {
		return 0, false
	}
	defer file.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if err := unix.FcntlFlock(file.Fd(), unix.F_GETLK, &lock); err != nil {
		return 0, false
	}
	return int(lock.Pid), lock.Type != unix.F_UNLCK
}

// findGuest returns nil if the environment is stopped.
func findGuest(folder Folder) (*Process, error) {
	pid, held := lockHolder(folder)
	if !held {
		return nil, nil
	}
	if pid <= 0 {
		return nil, errs.Unavailable.Errorf("it was started from another container or machine; stop it there")
	}
	process, err := os.FindProcess(pid)
	if err != nil {
		return nil, err
	}
	guest := &Process{process: process, exit: watchExit(pid)}
	// If the lock is still held, the id was not reused before the handles were taken.
	if again, held := lockHolder(folder); !held || again != pid {
		guest.release()
		return nil, nil
	}
	return guest, nil
}

// End sends a signal, and waits until the process has ended.
func (p *Process) End(ctx context.Context, signal syscall.Signal) error {
	if err := p.process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	for !p.exit.awaitExit(pollInterval) {
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	return nil
}

func (p *Process) release() {
	p.exit.close()
	_ = p.process.Release()
}

// awaitGone stands in for a handle on a process where the system gives none.
func awaitGone(pid int, wait time.Duration) bool {
	time.Sleep(wait)
	return unix.Kill(pid, 0) != nil
}
