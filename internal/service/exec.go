package service

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

const (
	maxSeconds = 365 * 24 * 60 * 60
	// What a guest says of one command is bounded here, as the guest is not trusted to.
	maxGuestNotices = 64
	maxShortLine    = 400
)

// Exec runs a command. A non-zero exit is a result, and no error.
func (s *Service) Exec(ctx context.Context, caller Caller, request ExecRequest) (ExecResult, error) {
	effect := workspace.Runs
	if request.Background {
		effect = workspace.Watches
	}
	return perform(ctx, s, caller, operation[ExecResult]{
		tool: "exec", target: request.Target,
		needs: needs{
			sandbox: true, oneTrip: true, setup: sandbox.SetupForCommand, changesFiles: true, showsContent: true,
			wait: waitOf(request.WaitSeconds, DefaultWait), effect: effect,
		},
		judge: func(c *call) (gate.Action, error) {
			if err := cmp.Or(checkSeconds("timeout_seconds", &request.TimeoutSeconds), checkSeconds("wait_seconds", request.WaitSeconds)); err != nil {
				return gate.Action{}, err
			}
			return c.judgeCommand(request.Command, request)
		},
		run: func(c *allowedCall) (ExecResult, error) {
			command, err := c.newCommand(ctx, request.Cwd, request.Env, request.TTY)
			if err != nil {
				return ExecResult{}, err
			}
			command.Command, command.Stdin = c.action.Verdict.Command, []byte(request.Stdin)
			command.Timeout, command.Wait, command.Background = duration(request.TimeoutSeconds), max(time.Until(c.due), time.Nanosecond), request.Background
			if request.Background && caller.User && c.conn.Lifecycle == config.LifecycleSession {
				c.note("Unless a server, shell or preview has this sandbox open, it stops within seconds and ends the command. Open one first, or set lifecycle.policy to longrunning.")
			}
			state, err := callAndScan(ctx, c, wire.Exec, command)
			return c.finishCommand(ctx, state, err)
		},
	})
}

// CheckCommand judges a line and runs nothing. It needs no store.
func (s *Service) CheckCommand(_ context.Context, caller Caller, line string) (policy.Verdict, error) {
	loaded, err := s.Config(caller)
	if err != nil {
		return policy.Verdict{}, err
	}
	return loaded.Policy.Command(line, nil)
}

// checkSeconds accepts nil, which is an argument that was left out.
func checkSeconds(argument string, seconds *float64) error {
	if seconds != nil && *seconds < 0 {
		return errs.InvalidArgument.Errorf("%s must not be negative", argument)
	}
	return nil
}

// duration rounds up, since a tiny time that became zero would mean no limit.
func duration(seconds float64) time.Duration {
	return time.Duration(math.Ceil(min(seconds, maxSeconds) * float64(time.Second)))
}

// waitOf never returns zero for a wait that was given, since to the guest that is for ever.
func waitOf(seconds *float64, unset time.Duration) time.Duration {
	if seconds == nil {
		return unset
	}
	return max(duration(*seconds), time.Nanosecond)
}

// judgeCommand judges a line, with the folder, variables and input of a request. The verdict's Command is
// the line with a configured script expanded, and is what must run.
func (c *call) judgeCommand(line string, request ExecRequest) (gate.Action, error) {
	switch {
	case strings.TrimSpace(line) == "":
		return gate.Action{}, errs.InvalidArgument.Errorf("command must not be empty")
	case strings.ContainsRune(line, 0):
		return gate.Action{}, errs.InvalidArgument.Errorf("command holds a NUL byte, which no shell can run; pass such data as a file")
	}
	if err := checkPath("cwd", cmp.Or(request.Cwd, ".")); err != nil {
		return gate.Action{}, err
	}
	for name, value := range request.Env {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.ContainsRune(value, 0) {
			return gate.Action{}, errs.InvalidArgument.Errorf(
				"env has the variable %q: a name must not be empty or hold \"=\", and nothing may hold a NUL byte", text.Shorten(name, maxQuoted))
		}
	}
	verdict, err := c.loaded.Policy.CommandWithInput(line, request.Env, request.Stdin)
	action := gate.Action{Subject: verdict.Command, Verdict: verdict}
	if verdict.Decision == policy.Ask {
		request.Target = Target{}
		action.Digest, action.Detail = digest(request), commandDetail(request)
	}
	return action, err
}

// newCommand returns all that the guest needs for a command, apart from what to run.
func (c *allowedCall) newCommand(ctx context.Context, cwd string, variables map[string]string, tty bool) (wire.ExecRequest, error) {
	configured, err := c.conn.Env()
	if err != nil {
		return wire.ExecRequest{}, err
	}
	linked, err := c.link.env(ctx)
	if err != nil {
		return wire.ExecRequest{}, err
	}
	env, hidden := slices.Concat(configured.Vars, linked.Vars), slices.Concat(configured.Secrets, linked.Secrets)
	c.masker, c.ownVariables = c.masker.With(hidden...), variables
	// A person's terminal shows their own files as they are, and must echo each key at once.
	c.keepsNoOutput = c.caller.User && tty
	if !c.keepsNoOutput {
		hidden = append(hidden, c.envSecrets(c.conn.Ref)...)
	}
	if !tty {
		env = slices.DeleteFunc(env, wire.NamesEditor)
	}
	return wire.ExecRequest{
		Dir: c.layout.folder(cwd), Env: append(env, assignments(variables)...), Secrets: hidden, Owner: c.backend.service.run, TTY: tty,
		Title: c.action.Subject, Call: c.id, MinFreeDisk: new(int64(c.loaded.Config.Resources.MinFreeDisk)),
	}, nil
}

// assignments returns variables as NAME=value, in order of name.
func assignments(variables map[string]string) (list []string) {
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		list = append(list, name+"="+variables[name])
	}
	return list
}

// commandDetail shows a person what else bears on a command.
func commandDetail(request ExecRequest) string {
	var lines []string
	if request.Cwd != "" {
		lines = append(lines, "Folder: "+text.Line(request.Cwd))
	}
	for _, variable := range assignments(request.Env) {
		lines = append(lines, "Variable: "+text.Line(variable))
	}
	if request.Background || request.TTY {
		lines = append(lines, "Its input stays open, and what is sent to it later is not judged.")
	}
	if request.Stdin != "" {
		lines = append(lines, "Input:", request.Stdin)
	}
	return strings.Join(lines, "\n")
}

// finishCommand audits a command and checkpoints what it did, even if its caller has gone.
func (c *allowedCall) finishCommand(ctx context.Context, state wire.Result, failure error) (ExecResult, error) {
	if c.isVoid(failure) {
		return ExecResult{}, failure
	}
	c.commandOver.Store(!state.Running)
	result := commandResult(state)
	c.noteWriteBeside(state)
	c.noteMasked(state)
	// With the time set now, the entry comes before its checkpoint in a timeline.
	entry := audit.Entry{Kind: audit.Command, Time: time.Now(), ExitCode: result.ExitCode, DurationMS: result.DurationMS}
	switch {
	case failure != nil:
		entry.ExitCode, entry.Detail = nil, c.masker.Mask(failure.Error())
	case state.Running:
		entry.Detail = "goes on as process " + state.Process
	case state.TimedOut:
		entry.Detail = "timed out"
	}
	if failure != nil && ctx.Err() == nil {
		c.auditEnd(ctx, entry)
		return result, failure // It did not start, or the sandbox was lost.
	}
	result.Changes, result.Checkpoint = c.recordCommand(ctx, c.action.Subject, state.Beside)
	entry.Output = c.keptOutput(ctx, state)
	c.auditEnd(ctx, entry)
	c.explainFailure(ctx, state, &result)
	c.maskOutput(&result)
	if !state.Running {
		c.commandEnded(ctx)
	}
	return result, failure
}

func commandResult(state wire.Result) ExecResult {
	result := ExecResult{
		Stdout: state.Stdout, Stderr: state.Stderr, Truncated: state.Truncated, TimedOut: state.TimedOut, Killed: state.Killed,
		Running: state.Running, Process: state.Process, DurationMS: state.Duration.Milliseconds(),
		Matched: state.Matched, NextOffset: state.NextOffset, StdoutLines: state.StdoutLines, StderrLines: state.StderrLines,
	}
	if !state.Running {
		result.ExitCode = &state.ExitCode
	}
	for _, limit := range state.Limits[:min(len(state.Limits), maxGuestNotices)] {
		result.Limits = append(result.Limits, shortLine(limit))
	}
	for _, waiting := range state.Waiting[:min(len(state.Waiting), maxGuestNotices)] {
		if state.Running {
			result.Notices = append(result.Notices, shortLine(waiting))
		}
	}
	for _, notice := range state.Notices[:min(len(state.Notices), maxGuestNotices)] {
		refused := Connection{Host: notice.Host, Port: notice.Port, Approval: notice.Approval, ID: notice.Approval, Reason: shortLine(notice.Text)}
		result.Refused = append(result.Refused, refused)
		if refused.Approval != "" {
			result.Approvals = append(result.Approvals, refused)
		}
	}
	return result
}

// shortLine returns a text as one line of bounded length.
func shortLine(s string) string {
	return text.Shorten(strings.Join(strings.Fields(s), " "), maxShortLine)
}

// commandEnded destroys a sandbox whose lifecycle is oneshot.
func (c *allowedCall) commandEnded(ctx context.Context) {
	ctx, cancel := withGrace(ctx)
	defer cancel()
	switch removed, err := c.backend.manager.Completed(ctx, c.conn); {
	case err != nil:
		c.note(fmt.Sprintf("This oneshot sandbox could not be destroyed: %v.", err))
	case removed:
		c.note("This was a oneshot sandbox: it has been destroyed, with its files and checkpoints.")
	}
}
