package sandbox

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// fileID tells a file from one that replaced it, which may have got the same inode. It is "" for none.
func fileID(path string) string {
	var stat unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_INO|unix.STATX_BTIME, &stat) != nil {
		return ""
	}
	return fmt.Sprint(stat.Ino, stat.Btime.Sec, stat.Btime.Nsec)
}
