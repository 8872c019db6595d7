package folder

import (
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

// bufferSize is also the largest file that is hashed and stored from memory.
const bufferSize = 1 << 20

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

func getBuffer() *[bufferSize]byte { return buffers.Get().(*[bufferSize]byte) }

func openAt(dir int, name string, flags int, mode uint32) (int, error) {
	for {
		if fd, err := unix.Openat(dir, name, flags, mode); !errors.Is(err, unix.EINTR) {
			return fd, err
		}
	}
}

func statAt(dir int, name string) (st unix.Stat_t, err error) {
	for {
		if err = unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW); !errors.Is(err, unix.EINTR) {
			return st, err
		}
	}
}

func kindOf(st *unix.Stat_t) tree.Kind {
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		return tree.File
	case unix.S_IFDIR:
		return tree.Dir
	case unix.S_IFLNK:
		return tree.Link
	default:
		return tree.None
	}
}

func permissions(st *unix.Stat_t) uint32 { return uint32(st.Mode & 0o7777) } //nolint:unconvert // Its width differs by system.

// entryOf returns all of an entry but its hash, target and totals.
func entryOf(name string, st *unix.Stat_t) tree.Entry {
	e := tree.Entry{Name: name, Kind: kindOf(st), MTime: st.Mtim.Nano()}
	if e.Kind != tree.Link {
		e.Mode = permissions(st)
	}
	if e.Kind == tree.File {
		e.Size = st.Size
	}
	return e
}

func stampOf(st *unix.Stat_t) stamp { return stamp{ctime: st.Ctim.Nano(), inode: st.Ino} }

// predates reports whether the stamp is older than now, so that any later change is sure to give the file another
// one. A file system that keeps only whole seconds may round by up to two.
func (s stamp) predates(now int64) bool {
	if s.ctime%int64(time.Second) == 0 {
		now -= int64(2 * time.Second)
	}
	return s.ctime < now
}

// trusted returns s if it predates now, and otherwise the zero stamp.
func (s stamp) trusted(now int64) stamp {
	if s.predates(now) {
		return s
	}
	return stamp{}
}

func readLink(dir int, name string) (string, error) {
	var buf [4096]byte
	n, err := unix.Readlinkat(dir, name, buf[:])
	if errors.Is(err, unix.EINVAL) {
		err = unix.ENOENT
	}
	return string(buf[:max(n, 0)]), err
}

// readNames lists an open folder in byte order. It stops somewhere past most names, if that is not 0.
func readNames(dir int, most int64) ([]string, error) {
	buf := getBuffer()
	defer buffers.Put(buf)
	var names []string
	for most == 0 || int64(len(names)) <= most {
		n, err := unix.ReadDirent(dir, buf[:64<<10])
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return nil, err
		}
		if n == 0 {
			break
		}
		_, _, names = unix.ParseDirent(buf[:n], -1, names)
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

func setTime(dir int, name string, mtime int64) error {
	t := unix.NsecToTimespec(mtime)
	return unix.UtimesNanoAt(dir, name, []unix.Timespec{t, t}, unix.AT_SYMLINK_NOFOLLOW)
}

// A descriptor reads a file without the cost of an [os.File], which would ask the poller about it.
type descriptor int

func (d descriptor) Read(p []byte) (int, error) {
	for {
		n, err := unix.Read(int(d), p)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return 0, err
		case n == 0 && len(p) > 0:
			return 0, io.EOF
		default:
			return n, nil
		}
	}
}
