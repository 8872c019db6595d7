package codex

import (
	"cmp"
	"context"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

type startRequest struct {
	ProcessID string            `json:"processId"`
	Argv      []string          `json:"argv"`
	Cwd       fileURL           `json:"cwd"`
	Env       map[string]string `json:"env"`
	TTY       bool              `json:"tty"`
	PipeStdin bool              `json:"pipeStdin"`
	Sandbox   *permissions      `json:"sandbox"`
	EnvPolicy struct {
		Set map[string]string `json:"set"` // the user's shell_environment_policy.set
	} `json:"envPolicy"`
	Metadata struct {
		ToolCallID string `json:"toolCallId"`
	} `json:"metadata"`
}

// line returns the command as the model wrote it, which is what the policy judges. It runs in the sandbox's usual
// shell, and not in a login shell, whose profile would reset PATH.
func (r startRequest) line() string {
	if len(r.Argv) == 3 && slices.Contains([]string{"bash", "sh"}, path.Base(r.Argv[0])) && (r.Argv[1] == "-c" || r.Argv[1] == "-lc") {
		return r.Argv[2]
	}
	return text.Join(r.Argv)
}

// clientEnv returns the user's own variables, and those with which Codex makes output plain. It passes on no others,
// so that the host's cannot enter the sandbox.
func (r startRequest) clientEnv() map[string]string {
	env := map[string]string{}
	maps.Copy(env, r.EnvPolicy.Set)
	for _, name := range []string{"PAGER", "GIT_PAGER", "GH_PAGER", "TERM", "COLORTERM", "NO_COLOR", "LANG", "LC_ALL", "LC_CTYPE", "CODEX_CI", "CODEX_THREAD_ID"} {
		if value, ok := r.Env[name]; ok {
			env[name] = value
		}
	}
	return env
}

// runCommand runs a command in the sandbox until it exits or ctx ends, and returns its exit code. By then it has its
// checkpoint.
func (e *executor) runCommand(ctx context.Context, r startRequest, p *process) (int, error) {
	if err := r.Sandbox.check(); err != nil {
		return 0, err
	}
	e.recorder.flush(ctx)
	request := service.StreamRequest{
		Command: r.line(), ClientEnv: r.clientEnv(), TTY: r.TTY,
		Stdout: p.writer("stdout"), Stderr: p.writer("stderr"), Signals: p.signals,
		Running: func(id string) {
			p.started(func(ctx context.Context, data []byte) error { return e.sendInput(ctx, id, data) })
		},
	}
	if folder := e.inSandbox(r.Cwd); folder != "." {
		request.Cwd = folder
	}
	if r.TTY {
		request.Stdout = p.writer("pty")
	}
	if r.TTY || r.PipeStdin {
		// This only keeps the input open. What Codex sends goes through sendInput, to be audited.
		silent, _ := io.Pipe()
		defer silent.Close()
		request.Stdin = silent
	}

	var result service.ExecResult
	err := e.WithApproval(ctx, func() (err error) {
		result, err = e.Service.Stream(ctx, e.Caller, request)
		return err
	})
	if err != nil {
		e.keep(service.FailureOf(err).Notes)
		return 0, err
	}
	e.keep(result.Notes)
	p.tell(result.Limits...)
	for _, connection := range result.Refused {
		p.tell(connection.Reason)
	}
	p.tell(e.takeNotices()...)
	return *cmp.Or(result.ExitCode, new(exitNotRun)), nil
}

// sendInput writes to a running command. What that changes is checkpointed as a step of its own.
func (e *executor) sendInput(ctx context.Context, id string, data []byte) error {
	request := service.ProcessRequest{Action: service.ProcessInput, Process: id, Input: string(data), WaitSeconds: new(0.0)}
	e.recorder.flush(ctx)
	result, err := e.Service.Process(ctx, e.Caller, request)
	if err != nil {
		return err
	}
	e.keep(result.Notes)
	// The write itself stays outside the step, so that a command which is slow to read holds up no other.
	return e.recorder.include(ctx, toolInput, strings.TrimSpace(id+" "+request.Input), func() error { return nil })
}
