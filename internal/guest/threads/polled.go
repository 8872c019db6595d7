package threads

import (
	"cmp"
	"errors"
	"io"
	"syscall"
)

// A Pollable is a pipe, terminal or socket in non-blocking mode.
type Pollable interface {
	syscall.Conn
	io.Closer
}

// Polled returns a conn whose reads and writes each take a slot of [Quick]. It holds none while it waits for the
// descriptor, and it honours deadlines. Do not hold a slot while closing it: closing waits for a call that may be
// waiting for a slot.
func Polled(conn Pollable) io.ReadWriteCloser { return polled{conn} }

type polled struct{ Pollable }

func (c polled) Read(p []byte) (int, error) {
	n, err := c.once(syscall.RawConn.Read, syscall.Read, p)
	if n == 0 && err == nil && len(p) > 0 {
		err = io.EOF
	}
	return n, err
}

func (c polled) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		var n int
		n, err = c.once(syscall.RawConn.Write, syscall.Write, p[written:])
		written += n
	}
	return written, err
}

// once makes one call, as soon as the descriptor is ready for it.
func (c polled) once(await func(syscall.RawConn, func(uintptr) bool) error, call func(int, []byte) (int, error), p []byte) (n int, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	waitErr := await(raw, func(fd uintptr) bool {
		Quick.Enter()
		defer Quick.Leave()
		for n, err = call(int(fd), p); errors.Is(err, syscall.EINTR); {
			n, err = call(int(fd), p)
		}
		return !errors.Is(err, syscall.EAGAIN)
	})
	return max(n, 0), cmp.Or(waitErr, err)
}
