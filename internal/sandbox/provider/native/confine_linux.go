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

// The filter is assembled by hand. libseccomp needs cgo, and the guest must be static. The libraries in pure Go build
// their tables of system calls each time the program starts, which every sandbox would wait for.

// Offsets in the kernel's seccomp_data, on a little-endian machine.
const (
	offsetNumber    = 0
	offsetArch      = 4
	offsetArguments = 16

	// x32Calls is where the numbers of a second ABI begin on amd64.
	x32Calls = 0x40000000
)

// forbiddenCalls reach parts of the kernel that no namespace divides, or that builds do not need.
func forbiddenCalls() []uint32 {
	return []uint32{
		unix.SYS_MOUNT, unix.SYS_UMOUNT2, unix.SYS_PIVOT_ROOT, unix.SYS_SETNS, unix.SYS_OPEN_TREE, unix.SYS_MOVE_MOUNT,
		unix.SYS_FSOPEN, unix.SYS_FSCONFIG, unix.SYS_FSMOUNT, unix.SYS_FSPICK, unix.SYS_MOUNT_SETATTR, unix.SYS_OPEN_BY_HANDLE_AT,
		unix.SYS_KEYCTL, unix.SYS_ADD_KEY, unix.SYS_REQUEST_KEY, unix.SYS_BPF, unix.SYS_PERF_EVENT_OPEN, unix.SYS_USERFAULTFD,
		unix.SYS_INIT_MODULE, unix.SYS_FINIT_MODULE, unix.SYS_DELETE_MODULE, unix.SYS_KEXEC_LOAD, unix.SYS_REBOOT,
		unix.SYS_SWAPON, unix.SYS_SWAPOFF, unix.SYS_ACCT, unix.SYS_QUOTACTL, unix.SYS_SYSLOG, unix.SYS_SETTIMEOFDAY, unix.SYS_CLOCK_SETTIME,
	}
}

// absentCalls take their arguments in memory, where a filter cannot check them. They fail as if they did not exist, so
// that programs fall back to older calls.
func absentCalls() []uint32 {
	return []uint32{unix.SYS_CLONE3, unix.SYS_IO_URING_SETUP, unix.SYS_IO_URING_ENTER, unix.SYS_IO_URING_REGISTER}
}

func seccompFilter(goarch string) ([]unix.SockFilter, error) {
	arch, ok := map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}[goarch]
	if !ok {
		return nil, fmt.Errorf("there is no seccomp filter for %s", goarch)
	}
	filter := []unix.SockFilter{
		load(offsetArch),
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: arch, Jt: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_KILL_PROCESS},
		load(offsetNumber),
		onlyIf(unix.BPF_JGE, x32Calls, 1), fail(unix.ENOSYS),
	}
	for _, call := range forbiddenCalls() {
		filter = append(filter, onlyIf(unix.BPF_JEQ, call, 1), fail(unix.EPERM))
	}
	for _, call := range absentCalls() {
		filter = append(filter, onlyIf(unix.BPF_JEQ, call, 1), fail(unix.ENOSYS))
	}
	for _, rule := range []struct {
		call, argument uint32
		test           uint16
		value          uint32
	}{
		{unix.SYS_CLONE, 0, unix.BPF_JSET, unix.CLONE_NEWUSER}, // It would bring capabilities back.
		{unix.SYS_UNSHARE, 0, unix.BPF_JSET, unix.CLONE_NEWUSER},
		{unix.SYS_SOCKET, 0, unix.BPF_JEQ, unix.AF_VSOCK}, // It leads to a virtual machine's host.
		{unix.SYS_SOCKET, 0, unix.BPF_JEQ, unix.AF_ALG},
		{unix.SYS_IOCTL, 1, unix.BPF_JEQ, unix.TIOCSTI},
		{unix.SYS_IOCTL, 1, unix.BPF_JEQ, unix.TIOCLINUX},
	} {
		filter = append(filter, onlyIf(unix.BPF_JEQ, rule.call, 4),
			load(offsetArguments+8*rule.argument), onlyIf(rule.test, rule.value, 1), fail(unix.EPERM), load(offsetNumber))
	}
	return append(filter, unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW}), nil
}

func load(offset uint32) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}
}

// onlyIf skips the next instructions unless the test holds.
func onlyIf(test uint16, value uint32, instructions uint8) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_JMP | test, K: value, Jf: instructions}
}

func fail(errno unix.Errno) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(errno)}
}
