package lock

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

// InFile returns locks that are each one byte of the file at path, which stays empty.
func InFile(path string) (*Table, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, errs.Unavailable.Errorf("cannot write to the state folder: %w; make it writable, or choose another with --state-dir", err)
	}
	return newTable("", fileSession{f}), nil
}

// fileSession uses open-file-description locks. Unlike classic ones, they are not lost when the
// process closes some other descriptor of the file.
type fileSession struct{ file *os.File }

func (s fileSession) set(kind int16, start, length int64) error {
	return unix.FcntlFlock(s.file.Fd(), setLock, &unix.Flock_t{Type: kind, Start: start, Len: length})
}

func (s fileSession) try(key int64, mode record.LockMode) (bool, error) {
	kind := int16(unix.F_WRLCK)
	if mode == record.Shared {
		kind = unix.F_RDLCK
	}
	err := s.set(kind, key, 1)
	if err == nil || errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EACCES) {
		return err == nil, nil
	}
	return false, errs.Unavailable.Errorf("cannot lock %s: %w; keep the state folder on a local file system", s.file.Name(), err)
}

func (s fileSession) release(key int64, _ record.LockMode) { _ = s.set(unix.F_UNLCK, key, 1) }

// close unlocks first, because a child that is between fork and exec shares the descriptor.
func (s fileSession) close() error { return errors.Join(s.set(unix.F_UNLCK, 0, 0), s.file.Close()) }
