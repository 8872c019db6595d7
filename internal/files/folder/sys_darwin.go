package folder

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	renameExchange  = unix.RENAME_SWAP
	renameNoReplace = unix.RENAME_EXCL
)

// fileClock returns a time no later than that which the kernel would put on a file now.
func fileClock() int64 { return time.Now().Add(-20 * time.Millisecond).UnixNano() }

func copyInKernel(_, _ int, _ int64) (bool, error) { return false, nil }

func bootID() string {
	id, _ := unix.Sysctl("kern.bootsessionuuid") // It fails only for an unknown name.
	return id
}

func diskSequence(string) string { return "" }

func renameWith(from, to location, flags uint) error {
	return unix.RenameatxNp(from.dir, from.name, to.dir, to.name, uint32(flags))
}

func hasWriter(int) bool { return false }
