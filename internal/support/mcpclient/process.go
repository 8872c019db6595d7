package mcpclient

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/mark3labs/mcp-go/client/transport"

	"sandbox-mcp/internal/support/text"
)

// ErrUnsent marks a request that the server cannot have seen.
var ErrUnsent = errors.New("it no longer reads its input")

// Spawn starts a server on stdio, since mcp-go would neither bound a line nor end the process's group.
// prepare returns a command that leads a group and ends with life. If its Stderr is a [fmt.Stringer],
// [Conn.Explain] quotes that.
func Spawn(ctx context.Context, version string, prepare func(life context.Context) (*exec.Cmd, error)) (*Conn, error) {
	return connect(ctx, version, func(c *Conn) (transport.Interface, error) {
		cmd, err := prepare(c.life)
		if err != nil {
			return nil, err
		}
		// With an in-memory pipe, Wait returns only once all of the server's output has been read.
		output, sink := io.Pipe()
		cmd.Stdout = &lineLimit{to: sink, exceeded: c.end}
		input, err := cmd.StdinPipe()
		if err == nil {
			err = cmd.Start()
		}
		if err != nil {
			return nil, fmt.Errorf("%w; the user must check its command in the configuration", err)
		}
		c.exited = make(chan struct{})
		go c.reap(cmd, sink)
		stdio := transport.NewIO(output, requests{input, output, &c.sent}, nil)
		transport.WithCommandLogger(slog.New(slog.DiscardHandler))(stdio)
		return stdio, nil
	})
}

func (c *Conn) reap(cmd *exec.Cmd, sink io.Closer) {
	defer close(c.exited)
	_ = cmd.Wait() // The state says more.
	_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
	c.exit = cmd.ProcessState.String()
	if cmd.Stdout.(*lineLimit).length > maxMessage {
		c.exit = "a message was over the limit of " + text.Size(maxMessage)
	}
	if stderr, ok := cmd.Stderr.(fmt.Stringer); ok {
		if said := strings.TrimSpace(stderr.String()); said != "" {
			c.exit += "; it said: " + said
		}
	}
	c.end()
	_ = sink.Close()
}

// requests is a process's input. Closing it also lets go of the output, which then has no reader.
type requests struct {
	input  io.WriteCloser
	output io.Closer
	sent   *atomic.Int64
}

func (r requests) Write(p []byte) (int, error) {
	n, err := r.input.Write(p)
	r.sent.Add(int64(n))
	if n == 0 && (errors.Is(err, syscall.EPIPE) || errors.Is(err, os.ErrClosed)) {
		err = ErrUnsent
	}
	return n, err
}

func (r requests) Close() error { return errors.Join(r.input.Close(), r.output.Close()) }

// A lineLimit passes a stream on until a line is too long.
type lineLimit struct {
	to       io.Writer
	exceeded func()
	length   int
}

func (l *lineLimit) Write(p []byte) (int, error) {
	l.length += len(p)
	if bytes.IndexByte(p, '\n') >= 0 {
		l.length = len(p) - bytes.LastIndexByte(p, '\n')
	}
	if l.length > maxMessage {
		l.exceeded()
		return 0, io.ErrShortWrite
	}
	return l.to.Write(p)
}
