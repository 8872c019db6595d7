package files

import (
	"errors"

	"golang.org/x/sys/unix"
)

func openWithoutLinks(path string, flags int) (int, error) {
	return unix.Open(path, flags|unix.O_CLOEXEC|unix.O_NOFOLLOW, 0)
}

// OpenFolder returns a descriptor for a folder, whose absolute path must hold no link.
func OpenFolder(path string) (int, error) {
	return openWithoutLinks(path, unix.O_RDONLY|unix.O_DIRECTORY)
}

func createUnnamed(int) (int, error) { return -1, errors.ErrUnsupported }

func nameUnnamed(int, int, string) error { return errors.ErrUnsupported }
