package folder

import "golang.org/x/sys/unix"

const (
	renameExchange  = unix.RENAME_SWAP
	renameNoReplace = unix.RENAME_EXCL
)

func renameWith(from, to location, flags uint) error {
	return unix.RenameatxNp(from.dir, from.name, to.dir, to.name, uint32(flags))
}

func hasWriter(int) bool { return false }
