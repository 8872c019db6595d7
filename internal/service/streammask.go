package service

import (
	"bytes"
	"context"
	"io"
	"time"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/poll"
)

const (
	// outputDelay is the least time that an agent's output waits. A command such as tee prints a secret before it saves it.
	outputDelay = 100 * time.Millisecond
	// searchPause is how many times as long as a search for .env files took the next one waits, to bound their cost.
	searchPause = 4
	// maxDelayed is how many pieces of output may wait. A command that prints more is slowed.
	maxDelayed = 256
)

// A delayedOutput masks the secrets that a streamed command itself puts in .env files. The guest masks only those that
// were known when the command began.
type delayedOutput struct {
	pieces  chan piece
	streams []*mask.Writer
	masker  *mask.Masker
}

type piece struct {
	stream *mask.Writer
	data   []byte
}

type delayedStream struct {
	pieces chan<- piece
	stream *mask.Writer
}

func (s delayedStream) Write(p []byte) (int, error) {
	s.pieces <- piece{s.stream, bytes.Clone(p)}
	return len(p), nil
}

// runStreamed runs a command with the streams of a request, and finishes it. All of its output has been written when
// this returns.
func (c *allowedCall) runStreamed(ctx context.Context, command wire.ExecRequest, request StreamRequest) (wire.Result, ExecResult, error) {
	// A person knows their own secrets, and wants their output at once.
	if c.caller.User || c.loaded.Config.Workspace.ShowEnvSecrets {
		state, err := c.runAttached(ctx, command, request)
		result, err := c.finishStreamed(ctx, state, err)
		return state, result, err
	}
	output := &delayedOutput{pieces: make(chan piece, maxDelayed)}
	request.Stdout, request.Stderr = output.delay(request.Stdout), output.delay(request.Stderr)
	running, ended := context.WithCancel(context.WithoutCancel(ctx))
	unwritten := make(chan []piece)
	session, query := c.conn.Session, envfile.Query{Global: c.conn.Ignore(), Search: true}
	go func() { unwritten <- output.pass(running, session, query) }()

	state, err := c.runAttached(ctx, command, request)
	ended()
	rest := <-unwritten
	result, err := c.finishStreamed(ctx, state, err)
	output.write(append(rest, output.take()...), c.envSecrets(c.conn.Ref))
	for _, stream := range output.streams {
		_ = stream.Flush() // As in write.
		if stream.Found && !state.Masked {
			state.Masked = true
			c.noteMasked(state)
		}
	}
	return state, result, err
}

// finishStreamed is finishCommand for a command whose stream could carry no scan.
func (c *allowedCall) finishStreamed(ctx context.Context, state wire.Result, failure error) (ExecResult, error) {
	if failure == nil && c.knowsEnvSecrets() {
		_, _ = callAndScan(ctx, c, wire.Nothing, wire.None{}) // It only saves a round trip.
	}
	return c.finishCommand(ctx, state, failure)
}

func (d *delayedOutput) delay(to io.Writer) io.Writer {
	if to == nil {
		return nil
	}
	stream := &mask.Writer{To: to}
	d.streams = append(d.streams, stream)
	return delayedStream{d.pieces, stream}
}

// pass writes the output until ctx ends, and returns the pieces that it has taken and not written.
func (d *delayedOutput) pass(ctx context.Context, session *wire.Session, query envfile.Query) []piece {
	for delay := outputDelay; ; {
		var batch []piece
		select {
		case first := <-d.pieces:
			batch = append([]piece{first}, d.take()...)
		case <-ctx.Done():
			return nil
		}
		if poll.Sleep(ctx, delay) != nil {
			return batch
		}
		began := time.Now()
		files, _ := wire.EnvFiles.Call(ctx, session, query) // It fails only with the command.
		if ctx.Err() != nil {
			return batch
		}
		delay = max(outputDelay, searchPause*time.Since(began))
		var secrets []string
		for _, file := range files {
			secrets = append(secrets, file.Secrets...)
		}
		d.write(batch, secrets)
	}
}

// take returns the pieces that wait now.
func (d *delayedOutput) take() (batch []piece) {
	for range len(d.pieces) {
		batch = append(batch, <-d.pieces)
	}
	return batch
}

func (d *delayedOutput) write(batch []piece, secrets []string) {
	d.masker = d.masker.With(secrets...)
	for _, stream := range d.streams {
		stream.Masker = d.masker
	}
	for _, p := range batch {
		_, _ = p.stream.Write(p.data) // A client that has gone ends the call's context, and so the command.
	}
}
