package folder

import (
	"errors"

	"golang.org/x/sys/unix"
)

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
