package wire

import (
	"context"
	"io"
)

// A Command is a process whose input and output are streamed.
type Command struct {
	Process string // its id, for the other methods

	session *Session
	stream  *Stream
}

// Start runs a command with its input open. Background and Wait are ignored. If ctx ends, or Close is
// called, before the command does, it ends with every descendant. Call Wait or Close.
func Start(ctx context.Context, s *Session, request ExecRequest) (*Command, error) {
	stream, err := Attach.Open(ctx, s, request)
	if err != nil {
		return nil, err
	}
	var first AttachEvent
	if err := stream.recvOne(&first); err != nil {
		_ = stream.Close()
		return nil, err
	}
	return &Command{Process: first.Process, session: s, stream: stream}, nil
}

// Write writes to the command's standard input.
func (c *Command) Write(p []byte) (int, error) { return c.stream.Write(p) }

// CloseWrite ends the command's standard input.
func (c *Command) CloseWrite() error { return c.stream.CloseWrite() }

// Signal sends a signal, named as in "SIGINT".
func (c *Command) Signal(ctx context.Context, name string) error {
	_, err := ProcessSignal.Call(ctx, c.session, SignalRequest{Process: c.Process, Signal: name})
	return err
}

// Resize sets the size of the command's terminal.
func (c *Command) Resize(ctx context.Context, size Size) error {
	_, err := ProcessResize.Call(ctx, c.session, ResizeRequest{Process: c.Process, Size: size})
	return err
}

// Wait copies all output until the command exits; a slow writer slows the command. The result holds
// an excerpt of it as well.
func (c *Command) Wait(stdout, stderr io.Writer) (Result, error) {
	defer c.Close()
	for {
		var event AttachEvent
		err := c.stream.recvOne(&event)
		if err == nil && len(event.Stdout) > 0 {
			_, err = stdout.Write(event.Stdout)
		}
		if err == nil && len(event.Stderr) > 0 {
			_, err = stderr.Write(event.Stderr)
		}
		if err != nil {
			return Result{}, err
		}
		if event.Result != nil {
			return *event.Result, nil
		}
	}
}

// Close ends the command if it is still running. It can be repeated.
func (c *Command) Close() error { return c.stream.Close() }
