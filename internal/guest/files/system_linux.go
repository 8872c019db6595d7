package files

import (
	"errors"
	"strconv"

	"golang.org/x/sys/unix"
)

// openWithoutLinks fails if a command has put a link into the path since it was resolved.
func openWithoutLinks(path string, flags int) (int, error) {
	flags |= unix.O_CLOEXEC | unix.O_NOFOLLOW
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: uint64(flags), Resolve: unix.RESOLVE_NO_SYMLINKS})
	if errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) { // An old kernel, or an engine's filter.
		return openStepwise(path, flags)
	}
	return fd, err
}

func openStepwise(path string, flags int) (int, error) {
	const passing = unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC | unix.O_NOFOLLOW
	parts := append([]string{"."}, split(path)...)
	fd, err := unix.Open("/", passing, 0)
	for i := 0; i < len(parts) && err == nil; i++ {
		folder, mode := fd, passing
		if i == len(parts)-1 {
			mode = flags
		}
		fd, err = unix.Openat(folder, parts[i], mode, 0)
		_ = unix.Close(folder)
	}
	return fd, err
}

// OpenFolder returns a descriptor for a folder, whose absolute path must hold no link.
func OpenFolder(path string) (int, error) {
	return openWithoutLinks(path, unix.O_PATH|unix.O_DIRECTORY)
}

// createUnnamed makes a file that a crash cannot leave behind.
func createUnnamed(folder int) (int, error) {
	return unix.Openat(folder, ".", unix.O_TMPFILE|unix.O_WRONLY|unix.O_CLOEXEC, newFileMode)
}

func nameUnnamed(fd, folder int, name string) error {
	return unix.Linkat(unix.AT_FDCWD, "/proc/self/fd/"+strconv.Itoa(fd), folder, name, unix.AT_SYMLINK_FOLLOW)
}
