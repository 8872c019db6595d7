//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// adoptOrphans keeps every process that a trial starts a descendant, however its parents end.
func adoptOrphans() error { return unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) }

// awaitNoChildren reaps until this process has no descendant. It calls meanwhile each time that some remain.
func awaitNoChildren(ctx context.Context, meanwhile func()) error {
	const timeout, step = 20 * time.Second, 5 * time.Millisecond
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline) && ctx.Err() == nil; {
		pid, err := unix.Wait4(-1, nil, unix.WNOHANG, nil)
		if errors.Is(err, unix.ECHILD) {
			return nil
		}
		if pid <= 0 {
			meanwhile()
			time.Sleep(step)
		}
	}
	return errors.Join(fmt.Errorf("processes are left; see `ps --ppid %d`", os.Getpid()), ctx.Err())
}

// guestOf returns the id of the process that holds an environment's lock, or 0.
func guestOf(environment string) int {
	file, err := os.Open(filepath.Join(environment, "alive"))
	if err != nil {
		return 0
	}
	defer file.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if unix.FcntlFlock(file.Fd(), unix.F_GETLK, &lock) != nil || lock.Type == unix.F_UNLCK {
		return 0
	}
	return max(int(lock.Pid), 0)
}

// killGuest reports whether the environment had a guest to kill.
func killGuest(environment string) bool {
	pid := guestOf(environment)
	if pid == 0 {
		return false
	}
	process, err := os.FindProcess(pid)
	if err != nil {
		return false
	}
	defer process.Release() //nolint:errcheck // It only closes a handle.
	// If the lock is still held, the id was not reused before the handle was taken.
	return guestOf(environment) == pid && process.Kill() == nil
}

// usage is what some processes hold. It counts nothing for one that this user may not inspect.
type usage struct{ memory, descriptors, threads int64 }

func (u *usage) add(pid int) {
	folder := filepath.Join("/proc", strconv.Itoa(pid))
	status, _ := os.ReadFile(filepath.Join(folder, "status"))
	for line := range strings.Lines(string(status)) {
		var n int64
		if _, err := fmt.Sscanf(line, "RssAnon: %d kB", &n); err == nil {
			u.memory += n << 10
		} else if _, err := fmt.Sscanf(line, "Threads: %d", &n); err == nil {
			u.threads += n
		}
	}
	open, _ := os.ReadDir(filepath.Join(folder, "fd"))
	u.descriptors += int64(len(open))
}
