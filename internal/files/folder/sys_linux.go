package folder

import (
	"errors"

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
