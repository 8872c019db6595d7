package native

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/sandbox/provider"
)

// pidLimit returns a sandbox's bound on processes and threads. The default leaves half of the user's own
// allowance to their other programs.
func pidLimit(asked int64) int64 {
	own := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_NPROC, &own) // It fails only for a bad argument.
	if os.Geteuid() == 0 {
		own.Cur = unix.RLIM_INFINITY
	}
	if asked > 0 {
		return int64(min(uint64(asked), own.Cur))
	}
	return int64(min(uint64(provider.DefaultPIDs(runtime.NumCPU())), own.Cur/2))
}

// kernelBoundsPIDs reports whether RLIMIT_NPROC bounds a sandbox, with no cgroup. Root is exempt from it, and
// before Linux 5.14 it counts all the user's processes, not those of one user namespace.
func kernelBoundsPIDs() bool {
	var major, minor int
	_, _ = fmt.Sscanf(read("/proc/sys/kernel/osrelease"), "%d.%d", &major, &minor)
	return os.Geteuid() != 0 && (major > 5 || major == 5 && minor >= 14)
}

// boundPIDs runs in a sandbox's first process. Commands cannot raise the limit again.
func boundPIDs(limit int64) error {
	if !kernelBoundsPIDs() {
		return nil
	}
	if err := unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: uint64(limit), Max: uint64(limit)}); err != nil {
		return fmt.Errorf("limit the sandbox to %d processes: %w", limit, err)
	}
	return nil
}
