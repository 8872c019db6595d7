package pack

import (
	"os"

	"golang.org/x/sys/unix"
)

// startWriteBack lets the disk work while the processor does, so the final sync has little left to
// wait for. It is only a hint.
func startWriteBack(file *os.File, offset, length int64) {
	_ = unix.SyncFileRange(int(file.Fd()), offset, length, unix.SYNC_FILE_RANGE_WRITE)
}
