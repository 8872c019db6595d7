package onhost

import (
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// lockAll locks the folder of all environments, and returns nil if it cannot.
func (e *Environments) lockAll(how int) (unlock func()) {
	dir, err := os.Open(e.dir)
	if err != nil {
		return nil
	}
	if unix.Flock(int(dir.Fd()), how) != nil {
		_ = dir.Close()
		return nil
	}
	return func() { unlockAndClose(dir) }
}

// unlockAndClose unlocks first, because a child between fork and exec has a copy of the descriptor.
func unlockAndClose(dir *os.File) {
	_ = unix.Flock(int(dir.Fd()), unix.LOCK_UN)
	_ = dir.Close()
}

// blockSweeps keeps every process from sweeping, while a half-made or half-removed folder is in use.
func (e *Environments) blockSweeps() (release func()) {
	if unlock := e.lockAll(unix.LOCK_SH); unlock != nil {
		return unlock
	}
	return func() {} // Then no sweep gets its lock either.
}

// sweep removes the folders that a process left when it died in Create or Destroy.
func (e *Environments) sweep() {
	unlock := e.lockAll(unix.LOCK_EX | unix.LOCK_NB)
	if unlock == nil {
		return
	}
	entries, _ := os.ReadDir(e.dir)
	unlock()
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), newPrefix) || strings.HasPrefix(entry.Name(), trashPrefix) {
			_ = RemoveTree(filepath.Join(e.dir, entry.Name())) // The next sweep tries again.
		}
	}
}
