package service

import (
	"cmp"
	"context"
	"io"
	"path"
	"strings"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

// A StepRequest runs a line from the shell tool of an agent on the host. It has no input and no time limit.
type StepRequest struct {
	Command string
	Cwd     string
	Output  io.Writer // gets both of its streams, in order
}

// A StepResult is how a step ended.
type StepResult struct {
	ExecResult
	Folder string // where its shell was at the end, by the project's path; "" if it exited before that
}

// Step runs a line to its end. If ctx ends first, so does everything that the line started.
func (s *Service) Step(ctx context.Context, caller Caller, request StepRequest) (StepResult, error) {
	return perform(ctx, s, caller, operation[StepResult]{
		tool:  "exec",
		needs: needs{sandbox: true, oneTrip: true, setup: sandbox.SetupForCommand, changesFiles: true, showsContent: true, effect: workspace.Runs},
		judge: request.judge,
		run: func(c *allowedCall) (result StepResult, _ error) {
			command, err := c.newCommand(ctx, request.Cwd, nil, false)
			if err != nil {
				return result, err
			}
			// The line writes only to standard output, which leaves standard error to carry the folder.
			c.stderrIsOurs = true
			command.Command = "exec 9>&2 2>&1 </dev/null; eval " + text.Quote(c.withSkills(ctx, c.action.Verdict.Command)) + " 9>&-\n" +
				`{ set -- $?; set +x; } 2>/dev/null; command pwd -P >&9 2>/dev/null; exit "$1"`
			state, finished, err := c.runStreamed(ctx, command, StreamRequest{Stdout: request.Output})
			result.ExecResult = finished
			if folder := strings.TrimSuffix(state.Stderr, "\n"); path.IsAbs(folder) {
				result.Folder = path.Clean(folder)
				if inside, ok := under(c.layout.root, result.Folder); ok {
					result.Folder = path.Join(cmp.Or(c.layout.standIn, c.layout.root), inside)
				}
			}
			result.Stdout, result.Stderr, result.Truncated = "", "", false
			return result, err
		},
	})
}

// CheckStep fails as [Service.Step] would at the gate, and runs nothing. An approval that was given stays for the step.
func (s *Service) CheckStep(ctx context.Context, caller Caller, request StepRequest) error {
	_, err := perform(ctx, s, caller, operation[struct{}]{
		tool: "exec",
		query: func(c *call) (none struct{}, _ error) {
			action, err := request.judge(c)
			if err != nil || action.Verdict.Decision == policy.Allow {
				return none, err
			}
			action.Early = true
			return none, c.approve(ctx, action, nil)
		},
	})
	return err
}

func (r StepRequest) judge(c *call) (gate.Action, error) {
	return c.judgeCommand(r.Command, ExecRequest{Command: r.Command, Cwd: r.Cwd})
}
