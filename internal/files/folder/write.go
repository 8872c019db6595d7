package folder

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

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
