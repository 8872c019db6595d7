package proc

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
)

const (
	defaultRows, defaultCols = 40, 120
	endOfFile                = 0x04 // Ctrl-D
)

// stdio is both ends of a command's standard files.
type stdio struct {
	child   [3]*os.File
	theirs  []*os.File // to close once the child has its copies
	input   *os.File   // nil if there is none
	outputs []*os.File
}

func (s *stdio) open(request wire.ExecRequest, null *os.File, keepInput bool) error {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	if request.TTY {
		return s.openTerminal(request.Size)
	}
	return s.openPipes(null, keepInput || len(request.Stdin) > 0)
}

func (s *stdio) openPipes(null *os.File, withInput bool) error {
	s.child[0] = null
	if withInput {
		r, w, err := os.Pipe()
		if err != nil {
			return err
		}
		s.child[0], s.theirs, s.input = r, append(s.theirs, r), w
	}
	for i := 1; i <= 2; i++ {
		r, w, err := os.Pipe()
		if err != nil {
			return err
		}
		s.child[i], s.theirs, s.outputs = w, append(s.theirs, w), append(s.outputs, r)
	}
	return nil
}

func (s *stdio) openTerminal(size wire.Size) error {
	blocking, terminal, err := pty.Open()
	if err != nil {
		return err
	}
	defer blocking.Close()
	s.child, s.theirs = [3]*os.File{terminal, terminal, terminal}, []*os.File{terminal}

	// Only a file that is non-blocking from the start has deadlines, and takes no thread to read.
	fd, err := unix.FcntlInt(blocking.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	err = unix.SetNonblock(fd, true)
	s.input = os.NewFile(uintptr(fd), "terminal")
	s.outputs = []*os.File{s.input}
	return cmp.Or(err, resize(s.input, size))
}

func resize(terminal *os.File, size wire.Size) error {
	winsize := &unix.Winsize{Row: cmp.Or(size.Rows, defaultRows), Col: cmp.Or(size.Cols, defaultCols)}
	return control(terminal, func(fd int) error { return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, winsize) })
}

// control uses a file's descriptor without making it blocking.
func control(file *os.File, use func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	err = raw.Control(func(fd uintptr) { useErr = use(int(fd)) })
	return cmp.Or(err, useErr)
}

func closeAll(files ...*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

// An input is a command's standard input. It has one writer at a time.
type input struct {
	file    *os.File
	tty     bool
	lock    chan struct{} // holds a value while someone writes
	midLine bool
}

var errInputClosed = errors.New("standard input is closed")

func (in *input) write(ctx context.Context, data []byte, thenClose bool) (int, error) {
	select {
	case in.lock <- struct{}{}:
		return in.writeLocked(ctx, data, thenClose)
	case <-ctx.Done():
		return 0, ctx.Err()
	}
}

func (in *input) writeLocked(ctx context.Context, data []byte, thenClose bool) (int, error) {
	defer func() { <-in.lock }()
	if len(data) > 0 {
		in.midLine = data[len(data)-1] != '\n' && data[len(data)-1] != '\r'
	}
	if thenClose && in.tty {
		if in.midLine { // The first only ends the line.
			data = append(data, endOfFile)
		}
		data, in.midLine = append(data, endOfFile), false
	}
	n, err := in.writeUntilDone(ctx, data)
	if err == nil && thenClose && !in.tty {
		_ = in.file.Close()
	}
	return n, err
}

func (in *input) writeUntilDone(ctx context.Context, data []byte) (int, error) {
	if len(data) == 0 {
		return 0, nil
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = in.file.SetWriteDeadline(time.Now())
		close(interrupted)
	})
	n, err := threads.Polled(in.file).Write(data)
	if !stop() {
		<-interrupted
		_ = in.file.SetWriteDeadline(time.Time{})
	}
	switch {
	case err == nil:
		return n, nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		return n, ctx.Err()
	}
	return n, errs.Conflict.Errorf("%w", errInputClosed)
}

const (
	pumpBuffer = 32 << 10
	maxPipe    = 1 << 20 // the most that a pipe can hold, without privileges
)

var buffers = sync.Pool{New: func() any { return new([pumpBuffer]byte) }}

// A pump reads one output of a command until every process has closed it.
type pump struct {
	file    *os.File
	masker  *mask.Masker
	deliver func([]byte)
	held    string      // may be the start of a secret
	masked  atomic.Bool // it has hidden one

	drained chan struct{} // closed once all that was written before drain has been delivered
	ended   chan struct{}
}

func (p *pump) run() {
	buffer := buffers.Get().(*[pumpBuffer]byte)
	defer buffers.Put(buffer)
	open := p.copy(buffer[:])
	if open {
		_ = p.file.SetReadDeadline(time.Time{})
		open = p.copyReady(buffer[:])
	}
	p.flush()
	if open {
		close(p.drained)
		p.copy(buffer[:])
		p.flush()
	} else {
		defer close(p.drained) // After ended, or it would seem that a child still has the output open.
	}
	close(p.ended)
}

// drain asks the pump to deliver what is waiting, and not to wait for the output's end.
func (p *pump) drain() { _ = p.file.SetReadDeadline(time.Now()) }

// copy delivers output until it ends or drain is called. It reports whether the output is still open.
func (p *pump) copy(buffer []byte) (open bool) {
	for from := threads.Polled(p.file); ; {
		n, err := from.Read(buffer)
		p.take(buffer[:n])
		if err != nil {
			return errors.Is(err, os.ErrDeadlineExceeded)
		}
	}
}

// copyReady delivers what can be read without waiting. It reports whether the output is still open.
func (p *pump) copyReady(buffer []byte) (open bool) {
	for total := 0; total < maxPipe; {
		var n int
		err := control(p.file, func(fd int) (err error) {
			threads.Quick.Do(func() { n, err = unix.Read(fd, buffer) })
			return err
		})
		if err != nil || n == 0 {
			return errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR)
		}
		p.take(buffer[:n])
		total += n
	}
	return true
}

func (p *pump) take(data []byte) {
	if p.masker != nil {
		plain := p.held + string(data)
		var masked string
		masked, p.held = p.masker.Split(plain)
		if masked != plain[:len(plain)-len(p.held)] {
			p.masked.Store(true)
		}
		data = []byte(masked)
	}
	if len(data) > 0 {
		p.deliver(data)
	}
}

func (p *pump) flush() {
	if p.held != "" {
		p.deliver([]byte(p.masker.Mask(p.held)))
		p.held = ""
	}
}
