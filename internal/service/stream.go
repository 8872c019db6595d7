package service

import (
	"cmp"
	"context"
	"io"
	"sync"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/text"
)

// shellLine starts the shell that runs every command, to read commands from its input.
const shellLine = `exec "$0"`

// Stream runs a command to its end with its streams attached. The result has an excerpt of the output
// only if Stdout and Stderr are both nil.
func (s *Service) Stream(ctx context.Context, caller Caller, request StreamRequest) (ExecResult, error) {
	return perform(ctx, s, caller, toolExec, request.Target, func(c *call) (ExecResult, error) {
		line := cmp.Or(request.Command, text.Join(request.Argv))
		verdict, err := c.judgeCommand(cmp.Or(line, "bash"), request.Cwd, request.Env, "")
		if err != nil {
			return ExecResult{}, err
		}
		if line == "" && request.TTY && caller.User {
			verdict = policy.Allowed("shell", typedByUser)
			verdict.Command = "shell"
		}
		command, err := c.admitCommand(ctx, verdict, ExecRequest{
			Command: line, Cwd: request.Cwd, Env: request.Env, TTY: request.TTY, TimeoutSeconds: request.Timeout.Seconds(),
		})
		if err != nil {
			return ExecResult{}, err
		}
		switch command.Timeout, command.Size = request.Timeout, request.Size; {
		case line == "":
			command.Command = shellLine
		case request.Command == "" && verdict.Command == line:
			command.Argv = request.Argv
		default:
			command.Command = verdict.Command
		}
		state, err := attach(ctx, c.conn.Session, command, request)
		if request.Stdout != nil || request.Stderr != nil {
			c.noteWriteBeside(verdict.Command, state)
			state.Stdout, state.Stderr, state.Truncated = "", "", false
		}
		return c.concludeCommand(ctx, verdict.Command, state, err)
	})
}

func attach(ctx context.Context, session *wire.Session, command wire.ExecRequest, request StreamRequest) (wire.Result, error) {
	if request.Started != nil {
		request.Started()
	}
	running, err := wire.Start(ctx, session, command)
	if err != nil {
		return wire.Result{}, err
	}
	defer running.Close()
	// A command may end without reading its input, so a failure to feed it is none of the call's.
	go func() {
		if request.Stdin != nil {
			_, _ = io.Copy(running, request.Stdin)
		}
		_ = running.CloseWrite()
	}()
	var relay sync.WaitGroup
	defer relay.Wait()
	ctx, ended := context.WithCancel(ctx)
	defer ended()
	relay.Go(func() { relayControls(ctx, running, request) })
	return running.Wait(cmp.Or(request.Stdout, io.Discard), cmp.Or(request.Stderr, io.Discard))
}

// relayControls drops errors, which mean that the command has just ended.
func relayControls(ctx context.Context, running *wire.Command, request StreamRequest) {
	for {
		select {
		case size, open := <-request.Resize:
			if !open {
				request.Resize = nil
				continue
			}
			_ = running.Resize(ctx, size)
		case signal, open := <-request.Signals:
			if !open {
				request.Signals = nil
				continue
			}
			_ = running.Signal(ctx, signal)
		case <-ctx.Done():
			return
		}
	}
}
