package native

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A scope says which threads make a system call. Capabilities belong to a thread, and any thread may
// start a command.
type scope bool

const (
	thisThread scope = false
	allThreads scope = true
)

//go:uintptrescapes
func (s scope) call(trap, a1, a2, a3 uintptr) error {
	var errno syscall.Errno
	if s == allThreads {
		_, _, errno = syscall.AllThreadsSyscall6(trap, a1, a2, a3, 0, 0, 0)
	} else {
		_, _, errno = syscall.RawSyscall6(trap, a1, a2, a3, 0, 0, 0)
	}
	if errno != 0 {
		return errno
	}
	return nil
}

// canReachAllThreads is false in a program that is linked with cgo.
func canReachAllThreads() bool { return allThreads.call(unix.SYS_GETPID, 0, 0, 0) == nil }

// emptyBoundingSet leaves the process the capabilities that it has, and lets no program get any.
func emptyBoundingSet(s scope) error {
	for capability := uintptr(0); ; capability++ {
		if err := s.call(unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability, 0); errors.Is(err, unix.EINVAL) && capability > 0 {
			return nil
		} else if err != nil {
			return fmt.Errorf("drop capability %d: %w", capability, err)
		}
	}
}

// confine gives up the remaining capabilities, and installs the filter.
func confine(s scope) error {
	// Emptying the permitted set empties the ambient one too.
	header, none := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	if err := s.call(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&none)), 0); err != nil {
		return fmt.Errorf("drop the capabilities: %w", err)
	}
	if err := s.call(unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1, 0); err != nil {
		return fmt.Errorf("set no-new-privileges: %w", err)
	}
	filter, err := seccompFilter(runtime.GOARCH)
	if err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	const flags = unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH
	if err := thisThread.call(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program))); err != nil {
		return fmt.Errorf("install the seccomp filter: %w", err)
	}
	return nil
}
