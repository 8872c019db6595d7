package proc

import (
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/threads"
)

// limitFileSize sets the largest file that a process and its future children may write.
func limitFileSize(pid int, bytes uint64) {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	var limit unix.Rlimit
	if unix.Prlimit(pid, unix.RLIMIT_FSIZE, nil, &limit) != nil {
		return
	}
	limit.Cur = min(bytes, limit.Max)
	_ = unix.Prlimit(pid, unix.RLIMIT_FSIZE, &limit, nil) // It has just ended.
}

// refuseFallocate makes fallocate fail in this process and its future children, as on a file system that lacks it. One
// call could fill a disk between two checks. Punching holes still works.
func refuseFallocate() error {
	const number, mode = 0, 24 // offsets in the kernel's seccomp_data, on a little-endian machine
	const load = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
	filter := []unix.SockFilter{
		{Code: load, K: number},
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: unix.SYS_FALLOCATE, Jf: 3},
		{Code: load, K: mode},
		{Code: unix.BPF_JMP | unix.BPF_JSET, K: unix.FALLOC_FL_PUNCH_HOLE, Jt: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EOPNOTSUPP)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	thread, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	if errno == 0 && thread != 0 {
		errno = unix.ESRCH // That thread could not be given the filter.
	}
	if errno != 0 {
		return os.NewSyscallError("seccomp", errno)
	}
	return nil
}

// openFiles returns paths that lead to the files that a process has open.
func openFiles(pid int) (paths []string) {
	folder := "/proc/" + strconv.Itoa(pid) + "/fd/"
	entries, _ := os.ReadDir(folder) // It has ended.
	for _, entry := range entries {
		paths = append(paths, folder+entry.Name())
	}
	return paths
}

// readMemory returns the bytes that a process holds by itself, and of shared memory. An exact figure is slow, and
// divides each page among the processes that have it.
func readMemory(pid int, exact bool) (private, shared int64) {
	folder := "/proc/" + strconv.Itoa(pid)
	if exact {
		if private, shared = readSizes(folder+"/smaps_rollup", "Pss_Anon:", "Pss_Shmem:"); private > 0 {
			return private, shared
		}
	}
	return readSizes(folder+"/status", "RssAnon:", "RssShmem:")
}

func machineMemory() (total, available int64) {
	return readSizes("/proc/meminfo", "MemTotal:", "MemAvailable:")
}

// readSizes returns two values, in bytes, of a file that lists names and kilobytes.
func readSizes(path, first, second string) (_, _ int64) {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	list, _ := os.ReadFile(path) // The process has ended.
	size := func(name string) int64 {
		_, rest, _ := strings.Cut(string(list), name)
		number, _, _ := strings.Cut(rest, " kB")
		return sum(strings.TrimSpace(number)) << 10
	}
	return size(first), size(second)
}
