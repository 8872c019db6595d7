//go:build !linux

package watch

import (
	"errors"
	"os"
)

func newBarrier() (*os.File, error) { return nil, errors.ErrUnsupported }

func watchLimit(string) (int, error) { return 0, ErrUnsupported }

// An inotify is never made here, since there is no barrier.
type inotify struct{}

func newInotify() (*inotify, error)              { return nil, errors.ErrUnsupported }
func (*inotify) add(string) error                { return errors.ErrUnsupported }
func (*inotify) remove(string)                   {}
func (*inotify) read(func(string, mark), func()) {}
func (*inotify) close() error                    { return nil }

// KeepsTimes reports whether the file system of path moves a file's times at a write through a mapping.
func KeepsTimes(string) bool { return true }

// AllProcesses lists none, since [HeldFiles] could not look into them.
func AllProcesses() []int { return nil }

// HeldFiles finds none here: there is no /proc.
func HeldFiles(string, []int, bool) Held { return Held{} }

// Links is never made here.
type Links struct{}

// NewLinks gives [ErrUnsupported].
func NewLinks() (*Links, error) { return nil, ErrUnsupported }

// Add gives [ErrUnsupported].
func (*Links) Add(int, string) error { return ErrUnsupported }

// AddLinked gives [ErrUnsupported].
func (*Links) AddLinked(int, string) error { return ErrUnsupported }

// Changed cannot rule it out.
func (*Links) Changed() bool { return true }

// Close does nothing.
func (*Links) Close() error { return nil }
