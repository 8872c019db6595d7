package store

import (
	"errors"
	"io/fs"
	"os"
)

// Deleted reports whether the embedded database was deleted, moved or replaced since it was opened. Such a
// store still answers, but nothing that it keeps will be found again.
func (s *Store) Deleted() bool {
	if s.file == nil {
		return false
	}
	now, err := os.Stat(s.filePath)
	return errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(s.file, now)
}
