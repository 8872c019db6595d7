package proc

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/support/mask"
)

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
