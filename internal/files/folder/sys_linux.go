package folder

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// fileClock returns a time no later than that which the kernel would put on a file now.
func fileClock() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) // It fails only for an unknown clock.
	return now.Nano()
}

// copyInKernel copies size bytes, sharing blocks where the file system can. It reports false, having
// copied nothing, if the two files do not allow it.
func copyInKernel(dst, src int, size int64) (bool, error) {
	for left := size; left > 0; {
		n, err := unix.CopyFileRange(src, nil, dst, nil, int(min(left, 1<<30)), 0)
		switch {
		case errors.Is(err, unix.EINTR):
		case left == size && (err != nil || n == 0):
			return false, nil //nolint:nilerr // A plain copy meets any real fault again.
		case err != nil:
			return true, err
		case n == 0:
			return true, errShrank
		default:
			left -= int64(n)
		}
	}
	return true, nil
}

var bootID = sync.OnceValue(func() string { return kernelValue("/proc/sys/kernel/random/boot_id") })

// diskSequence returns the number that the kernel gave the folder's disk when it was attached. Unlike a
// mount's id, it is the same in every namespace.
func diskSequence(path string) string {
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil {
		return ""
	}
	device := fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(st.Dev), unix.Minor(st.Dev))
	return cmp.Or(kernelValue(device+"/diskseq"), kernelValue(device+"/../diskseq")) // A partition has its disk's.
}

func kernelValue(file string) string {
	value, _ := os.ReadFile(file) // Not every kernel or file system has it.
	return strings.TrimSpace(string(value))
}

const (
	renameExchange  = unix.RENAME_EXCHANGE
	renameNoReplace = unix.RENAME_NOREPLACE
)

func renameWith(from, to location, flags uint) error {
	return unix.Renameat2(from.dir, from.name, to.dir, to.name, flags)
}

// hasWriter reports whether a process has the file open for writing, which is when it cannot be leased.
func hasWriter(fd int) bool {
	_, err := unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_RDLCK)
	if err == nil {
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_UNLCK) // Closing the file does it too.
	}
	return errors.Is(err, unix.EAGAIN)
}
