package sqldb

import (
	"os"

	"golang.org/x/sys/unix"
)

func allocate(file *os.File, offset, length int64) error {
	return unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, offset, length)
}
