package folder

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

const (
	bufferSize     = 1 << 20
	scanBufferSize = 128 << 10
)

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

func getBuffer() *[bufferSize]byte { return buffers.Get().(*[bufferSize]byte) }

// scanBuffers are for listing and hashing, which gain nothing from more room. An idle guest still holds them.
var scanBuffers = sync.Pool{New: func() any { return new([scanBufferSize]byte) }}

func getScanBuffer() *[scanBufferSize]byte { return scanBuffers.Get().(*[scanBufferSize]byte) }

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
	buf := getScanBuffer()
	defer scanBuffers.Put(buf)
	var names []string
	for most == 0 || int64(len(names)) <= most {
		n, err := unix.ReadDirent(dir, buf[:])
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

// holeSize is the shortest run of zeros that is written as a hole.
const holeSize = 64 << 10

var errShrank = errors.New("the file shrank while it was copied")

// writeFile makes a new file like e, and returns its stamp. With durable it is synced.
func writeFile(dir int, name string, e tree.Entry, content io.Reader, durable bool) (stamp, error) {
	fd, err := openAt(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, e.Mode&0o777)
	if err != nil {
		return stamp{}, err
	}
	st, err := finishFile(fd, dir, name, e, content)
	if err == nil && durable {
		err = unix.Fsync(fd)
	}
	err = cmp.Or(err, unix.Close(fd))
	if err != nil {
		_ = unix.Unlinkat(dir, name, 0) // The first error is the one to report.
	}
	return stampOf(&st), err
}

func finishFile(fd, dir int, name string, e tree.Entry, content io.Reader) (st unix.Stat_t, err error) {
	if err := writeContent(fd, content); err != nil {
		return st, err
	}
	if err := setTime(dir, name, e.MTime); err != nil {
		return st, err
	}
	// The mode is mostly right already, unless the umask took something.
	if err := unix.Fstat(fd, &st); err != nil || permissions(&st) == e.Mode {
		return st, err
	}
	if err := unix.Fchmod(fd, e.Mode); err != nil {
		return st, err
	}
	err = unix.Fstat(fd, &st)
	return st, err
}

// WriteWithHoles writes content to an empty file, and leaves its long runs of zeros as holes.
func WriteWithHoles(file *os.File, content io.Reader) error {
	return writeContent(int(file.Fd()), content)
}

// writeContent reads content to its end, since that is where a damaged blob fails.
func writeContent(fd int, content io.Reader) error {
	if from, ok := content.(*source); ok && !from.sparse {
		if done, err := copyInKernel(fd, from.fd, from.left); done {
			return err
		}
	}
	buf := getBuffer()
	defer buffers.Put(buf)
	var (
		offset int64
		hole   bool
	)
	for {
		n, err := fillBuffer(content, buf[:holeSize*2])
		if n > 0 {
			if hole = n >= holeSize && buf[0] == 0 && bytes.Equal(buf[:n-1], buf[1:n]); !hole {
				if err := writeAt(fd, buf[:n], offset); err != nil {
					return err
				}
			}
			offset += int64(n)
		}
		switch {
		case err == nil:
		case err != io.EOF: //nolint:errorlint // Only the bare one is a clean end.
			return err
		case hole:
			return unix.Ftruncate(fd, offset)
		default:
			return nil
		}
	}
}

// fillBuffer is [io.ReadFull], except that it keeps a reader's own unexpected end apart from a clean one.
func fillBuffer(r io.Reader, buf []byte) (n int, err error) {
	for n < len(buf) && err == nil {
		var got int
		got, err = r.Read(buf[n:])
		n += got
	}
	return n, err
}

func writeAt(fd int, data []byte, offset int64) error {
	for len(data) > 0 {
		n, err := unix.Pwrite(fd, data, offset)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return err
		}
		data, offset = data[n:], offset+int64(n)
	}
	return nil
}

func writeLink(dir int, name string, e tree.Entry) error {
	if err := unix.Symlinkat(e.Target, dir, name); err != nil {
		return err
	}
	return setTime(dir, name, e.MTime)
}
