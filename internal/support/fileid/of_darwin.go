package fileid

import "golang.org/x/sys/unix"

// Of returns the ID of what path leads to.
func Of(path string) ID {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return ID{}
	}
	return ID{Inode: stat.Ino, Born: stat.Btim.Nano()}
}
