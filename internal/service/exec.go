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
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

const (
	toolExec = "exec"

	maxSeconds = 365 * 24 * 60 * 60
	// What a guest says of one command is bounded here, as the guest is not trusted to.
	maxRemarks    = 64
	maxRemarkText = 400
)

// Exec runs a command. A non-zero exit is a result, and no error.
func (s *Service) Exec(ctx context.Context, caller Caller, request ExecRequest) (ExecResult, error) {
	return perform(ctx, s, caller, toolExec, request.Target, func(c *call) (ExecResult, error) {
		timeout, err := seconds("timeout_seconds", request.TimeoutSeconds)
		if err != nil {
			return ExecResult{}, err
		}
		c.patience, err = waitOf(request.WaitSeconds, DefaultWait)
		if err != nil {
			return ExecResult{}, err
		}
		verdict, err := c.judgeCommand(request.Command, request.Cwd, request.Env, request.Stdin)
		if err != nil {
			return ExecResult{}, err
		}
		command, err := c.admitCommand(ctx, verdict, request)
		if err != nil {
			return ExecResult{}, err
		}
		command.Command, command.Stdin = verdict.Command, []byte(request.Stdin)
		command.Timeout, command.Wait, command.Background = timeout, max(time.Until(c.due), time.Nanosecond), request.Background
		if request.Background && caller.User && c.conn.Lifecycle == config.LifecycleSession {
			c.note("Unless a server, shell or preview has this sandbox open, it stops within seconds and ends the command. Open one first, or set lifecycle.policy to longrunning.")
		}
		c.action = workspace.Runs
		if request.Background {
			c.action = workspace.Watches
		}
		state, err := wire.Exec.Call(ctx, c.conn.Session, command)
		return c.concludeCommand(ctx, verdict.Command, state, err)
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

func seconds(argument string, value float64) (time.Duration, error) {
	if value < 0 {
		return 0, errs.InvalidArgument.Errorf("%s must not be negative", argument)
	}
	return time.Duration(math.Ceil(min(value, maxSeconds) * float64(time.Second))), nil // rounded down, a tiny time would mean none
}

// waitOf never returns zero for a wait that was given, since to the guest that is for ever.
func waitOf(value *float64, unset time.Duration) (time.Duration, error) {
	if value == nil {
		return unset, nil
	}
	wait, err := seconds("wait_seconds", *value)
	return max(wait, time.Nanosecond), err
}

func (c *call) judgeCommand(line, cwd string, env map[string]string, stdin string) (policy.Verdict, error) {
	switch {
	case strings.TrimSpace(line) == "":
		return policy.Verdict{}, errs.InvalidArgument.Errorf("command must not be empty")
	case strings.ContainsRune(line, 0):
		return policy.Verdict{}, errs.InvalidArgument.Errorf("command holds a NUL byte, which no shell can run; pass such data as a file")
	}
	if err := checkPath("cwd", cmp.Or(cwd, ".")); err != nil {
		return policy.Verdict{}, err
	}
	for name, value := range env {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.ContainsRune(value, 0) {
			return policy.Verdict{}, errs.InvalidArgument.Errorf(
				"env has the variable %q: a name must not be empty or hold \"=\", and nothing may hold a NUL byte", text.Shorten(name, maxQuoted))
		}
	}
	return c.loaded.Policy.CommandWithInput(line, env, stdin)
}

// admitCommand passes the gate and opens the sandbox. It returns all of the request but what to run.
func (c *call) admitCommand(ctx context.Context, verdict policy.Verdict, request ExecRequest) (wire.ExecRequest, error) {
	variables := make([]string, 0, len(request.Env))
	for _, name := range slices.Sorted(maps.Keys(request.Env)) {
		variables = append(variables, name+"="+request.Env[name])
	}
	action := gate.Action{Subject: verdict.Command, Verdict: verdict}
	if verdict.Decision == policy.Ask {
		request.Target = Target{}
		action.Digest, action.Detail = digest(request), commandDetail(request, variables)
	}
	if err := c.enter(ctx, action); err != nil {
		return wire.ExecRequest{}, err
	}
	env, err := c.conn.Env(ctx)
	c.masker = c.masker.With(env.Secrets...)
	// A person's terminal shows their own files as they are, and must echo each key at once.
	if !c.caller.User || !request.TTY {
		env.Secrets = append(env.Secrets, c.envSecrets()...)
	}
	if !request.TTY {
		env.Vars = slices.DeleteFunc(env.Vars, wire.NamesEditor)
	}
	return wire.ExecRequest{
		Dir: c.layout.folder(request.Cwd), Env: append(env.Vars, variables...), Secrets: env.Secrets, Owner: c.service.run, TTY: request.TTY,
		MinFreeDisk: new(int64(c.loaded.Config.Resources.MinFreeDisk)),
	}, err
}

// commandDetail shows a person what else bears on a command.
func commandDetail(request ExecRequest, variables []string) string {
	var lines []string
	if request.Cwd != "" {
		lines = append(lines, "Folder: "+text.Line(request.Cwd))
	}
	for _, variable := range variables {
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

// concludeCommand audits a command and checkpoints what it did, even if its caller has gone.
func (c *call) concludeCommand(ctx context.Context, line string, state wire.Result, failure error) (ExecResult, error) {
	result := commandResult(state)
	c.noteWriteBeside(line, state)
	c.noteMasked(state)
	entry := audit.Entry{Kind: audit.Command, Subject: line, ExitCode: result.ExitCode, DurationMS: result.DurationMS}
	switch {
	case failure != nil:
		entry.ExitCode, entry.Detail = nil, c.masker.Mask(failure.Error())
	case state.Running:
		entry.Detail = "goes on as process " + state.Process
	case state.TimedOut:
		entry.Detail = "timed out"
	}
	// The entry is written while the guest looks for changes.
	entry.Time = time.Now() // so that it comes before its checkpoint in a timeline
	audited := make(chan error, 1)
	go func() { audited <- c.audit(ctx, entry) }()
	mayHaveRun := failure == nil || ctx.Err() != nil
	if mayHaveRun {
		result.Changes, result.Checkpoint = c.record(ctx, line)
	}
	c.maskOutput(&result)
	if err := <-audited; err != nil {
		c.note(fmt.Sprintf("The audit log lacks the end of this command: %v.", err))
	}
	if mayHaveRun && !state.Running {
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
	for _, limit := range state.Limits[:min(len(state.Limits), maxRemarks)] {
		result.Limits = append(result.Limits, remark(limit))
	}
	for _, notice := range state.Notices[:min(len(state.Notices), maxRemarks)] {
		refused := Connection{Host: notice.Host, Port: notice.Port, Approval: notice.Approval, ID: notice.Approval, Reason: remark(notice.Text)}
		if result.Refused = append(result.Refused, refused); refused.Approval != "" {
			result.Approvals = append(result.Approvals, refused)
		}
	}
	return result
}

func remark(s string) string {
	return text.Shorten(strings.Join(strings.Fields(s), " "), maxRemarkText)
}

// commandEnded lets a oneshot sandbox go.
func (c *call) commandEnded(ctx context.Context) {
	ctx, cancel := afterwards(ctx)
	defer cancel()
	switch removed, err := c.backend.manager.Completed(ctx, c.conn); {
	case err != nil:
		c.note(fmt.Sprintf("This oneshot sandbox could not be removed: %v.", err))
	case removed:
		c.note("This was a oneshot sandbox: it has been removed, with its files and checkpoints.")
	}
}
