//go:build !linux

package sandbox

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// fileID tells a file from one that replaced it, since APFS uses no inode twice. It is "" for none.
func fileID(path string) string {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return ""
	}
	return fmt.Sprint(stat.Ino)
}
