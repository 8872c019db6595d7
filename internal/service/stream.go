package service

import (
	"cmp"
	"context"
	"io"
	"path"
	"sync"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/text"
)

// shellLine starts the shell that runs every command, to read commands from its input.
const shellLine = `exec "$0"`

// Stream runs a command to its end with its streams attached. The result has an excerpt of the output
// only if Stdout and Stderr are both nil.
func (s *Service) Stream(ctx context.Context, caller Caller, request StreamRequest) (ExecResult, error) {
	line := cmp.Or(request.Command, text.Join(request.Argv))
	if request.Started != nil {
		request.Started = sync.OnceFunc(request.Started) // See [runPresuming].
	}
	return perform(ctx, s, caller, operation[ExecResult]{
		tool: "exec", target: request.Target,
		needs: needs{sandbox: true, oneTrip: true, setup: sandbox.SetupForCommand, changesFiles: true, showsContent: true},
		judge: func(c *call) (gate.Action, error) {
			action, err := c.judgeCommand(cmp.Or(line, "bash"), ExecRequest{
				Command: line, Cwd: request.Cwd, Env: request.Env, TTY: request.TTY, TimeoutSeconds: request.Timeout.Seconds(),
			})
			if line == "" && request.TTY && caller.User {
				action = askedByUser("shell")
			}
			return action, err
		},
		run: func(c *allowedCall) (ExecResult, error) {
			command, err := c.newCommand(ctx, request.Cwd, request.Env, request.TTY)
			if err != nil {
				return ExecResult{}, err
			}
			if path.IsAbs(request.Cwd) {
				command.Dir = c.readablePath(ctx, request.Cwd).Name
			}
			command.Timeout, command.Size = request.Timeout, request.Size
			command.Env = append(assignments(request.ClientEnv), command.Env...)
			switch judged := c.action.Verdict.Command; {
			case line == "":
				command.Command = shellLine
			case request.Command == "" && judged == line:
				command.Argv = request.Argv
			default:
				command.Command = c.withSkills(ctx, judged)
			}
			_, result, err := c.runStreamed(ctx, command, request)
			if request.Stdout != nil || request.Stderr != nil {
				result.Stdout, result.Stderr, result.Truncated = "", "", false
			}
			return result, err
		},
	})
}

// runAttached runs a command with the streams and controls of a request.
func (c *allowedCall) runAttached(ctx context.Context, command wire.ExecRequest, request StreamRequest) (wire.Result, error) {
	if request.Started != nil {
		request.Started()
	}
	running, err := wire.StartWith(ctx, c.conn.Session, c.presumed, command)
	c.settle(err)
	if err != nil {
		return wire.Result{}, err
	}
	defer running.Close()
	if request.Running != nil {
		request.Running(running.Process)
	}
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
