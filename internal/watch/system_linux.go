package watch

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// spareInstances are left for the user's other programs, out of the 128 that Linux gives by default.
	// It is low enough that three processes can count at once without seeing each other as a shortage.
	spareInstances = 32
	// leastWatches is the lowest limit that a kernel sets by itself.
	leastWatches = 8192
)

func newBarrier() (*os.File, error) {
	fd, err := unix.MemfdCreate("watch-barrier", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "watch-barrier"), nil
}

// watchLimit returns how many folders a new tracker of root may watch, which is half of the user's limit.
func watchLimit(root string) (int, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(root, &stat); err != nil {
		return 0, fmt.Errorf("watch %s: %w", root, err)
	}
	switch uint32(stat.Type) {
	case unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.V9FS_MAGIC,
		unix.FUSE_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, unix.AFS_SUPER_MAGIC:
		// On a network file system, the kernel has no events for what other machines write.
		return 0, ErrUnsupported
	}
	if !instancesFree(spareInstances + 1) {
		return 0, ErrExhausted
	}
	text, _ := os.ReadFile("/proc/sys/fs/inotify/max_user_watches")
	if most, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil {
		return most / 2, nil
	}
	return leastWatches / 2, nil
}

// instancesFree reports whether n more instances can be made, by making them and closing them again. The kernel
// shows the count in no other way, especially to a process in a namespace.
func instancesFree(n int) bool {
	if n == 0 {
		return true
	}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return instancesFree(n - 1)
}
