package service

import (
	"cmp"
	"context"
	"strings"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

const (
	// answerWait is how long an input waits for the process to answer.
	answerWait = time.Second

	// A filtered page leaves room for the number before each line.
	filteredLines = 1000
	filteredBytes = 16_000
)

// Process acts on the commands of a sandbox, whichever client started them.
func (s *Service) Process(ctx context.Context, caller Caller, request ProcessRequest) (ExecResult, error) {
	return perform(ctx, s, caller, "process", request.Target, func(c *call) (ExecResult, error) {
		act, err := request.action()
		if err != nil {
			return ExecResult{}, err
		}
		c.patience, _ = waitOf(request.WaitSeconds, DefaultWait) // The action has checked it.
		subject := strings.TrimSpace(request.Action + " " + request.Process + " " + request.Input)
		if err := c.enter(ctx, unjudged(subject)); err != nil {
			return ExecResult{}, err
		}
		if request.Action == ProcessList {
			return c.listProcesses(ctx)
		}
		c.action = workspace.Watches
		if request.Action == ProcessInput {
			c.action = workspace.Runs
		}
		state, err := act(ctx, c.conn.Session)
		if err != nil {
			return ExecResult{}, err
		}
		c.noteMasked(state)
		result := commandResult(state)
		result.Process = request.Process
		result.Changes, result.Checkpoint = c.record(ctx, request.Action+" "+request.Process)
		c.maskOutput(&result)
		if !state.Running {
			c.commandEnded(ctx)
		}
		return result, nil
	})
}

func (r ProcessRequest) action() (func(context.Context, *wire.Session) (wire.Result, error), error) {
	wait, err := waitOf(r.WaitSeconds, 0)
	switch {
	case err != nil:
		return nil, err
	case r.Offset < 0 || r.Limit < 0:
		return nil, errs.InvalidArgument.Errorf("offset and limit must not be negative")
	case r.Action != ProcessInput && (r.Input != "" || r.CloseStdin):
		return nil, errs.InvalidArgument.Errorf("input and close_stdin go only with the action %q", ProcessInput)
	case r.Action != ProcessList && r.Process == "":
		return nil, errs.InvalidArgument.Errorf("the action %q needs the argument \"process\": the id that exec gave, or one from the action list", r.Action)
	}
	switch r.Action {
	case ProcessList:
		return nil, nil
	case ProcessOutput:
		page := wire.OutputRequest{Process: r.Process, Offset: r.Offset, Limit: r.Limit, Pattern: r.Pattern}
		if r.Pattern != "" {
			page.Limit, page.Excerpt = min(cmp.Or(r.Limit, filteredLines), filteredLines), filteredBytes
		}
		return calling(wire.ProcessOutput, page), nil
	case ProcessWait:
		return calling(wire.ProcessWait, wire.WaitRequest{Process: r.Process, Wait: cmp.Or(wait, DefaultWait), Pattern: r.Pattern}), nil
	case ProcessInput:
		if r.Input == "" && !r.CloseStdin {
			return nil, errs.InvalidArgument.Errorf("the action %q needs the argument \"input\" or \"close_stdin\"", r.Action)
		}
		return calling(wire.ProcessInput, wire.InputRequest{Process: r.Process, Data: []byte(r.Input), Close: r.CloseStdin, Wait: cmp.Or(wait, answerWait)}), nil
	case ProcessKill:
		return calling(wire.ProcessKill, wire.ProcessRequest{Process: r.Process}), nil
	}
	return nil, errs.InvalidArgument.Errorf("there is no action %q; use list, output, wait, input or kill", r.Action)
}

func calling[Request any](method wire.Method[Request, wire.Result], request Request) func(context.Context, *wire.Session) (wire.Result, error) {
	return func(ctx context.Context, session *wire.Session) (wire.Result, error) {
		return method.Call(ctx, session, request)
	}
}

func (c *call) listProcesses(ctx context.Context) (ExecResult, error) {
	listed, err := wire.ProcessList.Call(ctx, c.conn.Session, wire.None{})
	processes := make([]Process, len(listed))
	for i, p := range listed {
		processes[i] = Process{
			Process: p.Process, Command: p.Command, Running: p.Running, TimedOut: p.TimedOut, TTY: p.TTY,
			StartedAt: p.Started, DurationMS: p.Duration.Milliseconds(), OutputBytes: p.OutputBytes,
		}
		if !p.Running {
			processes[i].ExitCode = &p.ExitCode
		}
	}
	return ExecResult{Processes: processes}, err
}
