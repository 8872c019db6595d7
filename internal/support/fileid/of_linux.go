package fileid

import (
	"time"

	"golang.org/x/sys/unix"
)

// Of returns the ID of what path leads to.
func Of(path string) ID {
	var stat unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, path, unix.AT_NO_AUTOMOUNT, unix.STATX_INO|unix.STATX_BTIME, &stat) != nil {
		return ID{}
	}
	return ID{Inode: stat.Ino, Born: stat.Btime.Sec*int64(time.Second) + int64(stat.Btime.Nsec)}
}
