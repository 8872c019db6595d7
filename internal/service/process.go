package service

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/audit"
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
	effect := workspace.Watches
	if request.Action == ProcessInput {
		effect = workspace.Runs
	}
	return perform(ctx, s, caller, operation[ExecResult]{
		tool: "process", target: request.Target,
		needs: needs{
			sandbox: true, oneTrip: true, existing: true, setup: sandbox.SetupUnneeded, showsContent: true,
			wait: waitOf(request.WaitSeconds, DefaultWait), effect: effect,
		},
		judge: func(*call) (gate.Action, error) {
			return unjudged(strings.TrimSpace(request.Action + " " + request.Process + " " + request.Input)), request.check()
		},
		run: func(c *allowedCall) (ExecResult, error) {
			var state wire.Result
			var err error
			switch id := request.Process; request.Action {
			case ProcessList:
				return c.listProcesses(ctx)
			case ProcessOutput:
				page := wire.OutputRequest{Process: id, Offset: request.Offset, Limit: request.Limit, Pattern: request.Pattern}
				if request.Pattern != "" {
					page.Limit, page.Excerpt = min(cmp.Or(request.Limit, filteredLines), filteredLines), filteredBytes
				}
				state, err = callAndScan(ctx, c, wire.ProcessOutput, page)
			case ProcessWait:
				state, err = callAndScan(ctx, c, wire.ProcessWait, wire.WaitRequest{Process: id, Wait: c.needs.wait, Pattern: request.Pattern})
			case ProcessInput:
				state, err = callAndScan(ctx, c, wire.ProcessInput, wire.InputRequest{
					Process: id, Data: []byte(request.Input), Close: request.CloseStdin, Wait: waitOf(request.WaitSeconds, answerWait),
				})
			case ProcessKill:
				state, err = callAndScan(ctx, c, wire.ProcessKill, wire.ProcessRequest{Process: id})
			}
			if err != nil {
				return ExecResult{}, err
			}
			c.noteMasked(state)
			result := commandResult(state)
			result.Process = request.Process
			ended := time.Now()
			result.Changes, result.Checkpoint = c.recordCommand(ctx, request.Action+" "+request.Process, state.Beside)
			if request.Action == ProcessWait && !state.Running {
				c.auditEnd(ctx, audit.Entry{Kind: audit.Command, Time: ended, ExitCode: result.ExitCode, DurationMS: result.DurationMS, Output: c.keptOutput(ctx, state)})
			}
			if request.Action == ProcessWait {
				c.explainFailure(ctx, state, &result)
			}
			c.maskOutput(&result)
			if !state.Running {
				c.commandEnded(ctx)
			}
			return result, nil
		},
	})
}

func (r ProcessRequest) check() error {
	switch err := checkSeconds("wait_seconds", r.WaitSeconds); {
	case err != nil:
		return err
	case r.Offset < 0 || r.Limit < 0:
		return errs.InvalidArgument.Errorf("offset and limit must not be negative")
	case r.Action != ProcessInput && (r.Input != "" || r.CloseStdin):
		return errs.InvalidArgument.Errorf("input and close_stdin go only with the action %q", ProcessInput)
	case r.Action != ProcessList && r.Process == "":
		return errs.InvalidArgument.Errorf("the action %q needs the argument \"process\": the id that exec gave, or one from the action list", r.Action)
	case r.Action == ProcessInput && r.Input == "" && !r.CloseStdin:
		return errs.InvalidArgument.Errorf("the action %q needs the argument \"input\" or \"close_stdin\"", r.Action)
	case !slices.Contains([]string{ProcessList, ProcessOutput, ProcessWait, ProcessInput, ProcessKill}, r.Action):
		return errs.InvalidArgument.Errorf("there is no action %q; use list, output, wait, input or kill", r.Action)
	}
	return nil
}

func (c *allowedCall) listProcesses(ctx context.Context) (ExecResult, error) {
	listed, err := callGuest(ctx, c, wire.ProcessList, wire.None{})
	processes := make([]Process, len(listed))
	for i, p := range listed {
		processes[i] = Process{
			Process: p.Process, Command: c.masker.MaskCut(p.Command), Running: p.Running, TimedOut: p.TimedOut, TTY: p.TTY,
			StartedAt: p.Started, DurationMS: p.Duration.Milliseconds(), OutputBytes: p.OutputBytes, Daemon: p.Daemon,
		}
		if !p.Running {
			processes[i].ExitCode = &p.ExitCode
		}
	}
	return ExecResult{Processes: processes}, err
}
