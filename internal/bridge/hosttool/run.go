package hosttool

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

const (
	// Together these stay within a result's text.
	maxStdout = 24_000
	maxStderr = 4_000

	signalExit = 128
)

// A Result has the fields that the exec tool's has.
type Result struct {
	ExitCode  int    `json:"exit_code"`
	Stdout    string `json:"stdout"`
	Stderr    string `json:"stderr,omitempty"`
	Truncated bool   `json:"truncated,omitempty"`
	TimedOut  bool   `json:"timed_out,omitempty"`
}

// Prepare sets up a configured program: in the project, with this process's environment and env. The end
// of ctx kills its group. configured is argv as the configuration has it.
func Prepare(ctx context.Context, loaded *config.Loaded, configured, argv []string, env map[string]config.Secret) (*exec.Cmd, error) {
	if err := loaded.CheckCommand(configured); err != nil {
		return nil, err
	}
	variables, err := config.ResolveAll(env)
	if err != nil {
		return nil, err
	}
	cmd := hostcmd.New(ctx, syscall.SIGKILL, argv)
	cmd.Dir = loaded.Places.Project
	cmd.Env = slices.DeleteFunc(cmd.Environ(), func(v string) bool { return strings.HasPrefix(v, "NGROK_AUTHTOKEN=") })
	for name, value := range variables {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	return cmd, nil
}

// Run runs the command until it exits or ctx ends. Neither a non-zero exit nor a timeout is an error.
func (c Call) Run(ctx context.Context, loaded *config.Loaded, masker *mask.Masker) (Result, error) {
	cmd, err := Prepare(ctx, loaded, c.tool.Command, c.Argv, c.tool.Env)
	if err != nil {
		return Result{}, err
	}
	stdout, stderr := NewExcerpt(maxStdout, masker), NewExcerpt(maxStderr, masker)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(slices.Concat(c.Input, []byte("\n"))), stdout, stderr
	if err := cmd.Run(); errors.Is(err, syscall.E2BIG) {
		return Result{}, errs.LimitExceeded.Errorf("the arguments are more than a command line takes; send less")
	} else if cmd.ProcessState == nil {
		return Result{}, errs.Unavailable.Errorf("start the command on the host: %w; the user must check bridge.tools in the configuration", err)
	}
	result := Result{ExitCode: exitCode(cmd.ProcessState), Stdout: stdout.String(), Stderr: stderr.String()}
	result.Truncated = stdout.dropped+stderr.dropped > 0
	result.TimedOut = !cmd.ProcessState.Exited() && errors.Is(ctx.Err(), context.DeadlineExceeded)
	return result, nil
}

func exitCode(state *os.ProcessState) int {
	if status, ok := state.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return signalExit + int(status.Signal())
	}
	return state.ExitCode()
}

// An Excerpt keeps the start and the end of a stream, masked.
type Excerpt struct {
	half       int
	masker     *mask.Masker
	held       string // may be the start of a secret
	head, tail string
	dropped    int64
}

// NewExcerpt returns one that keeps about limit bytes. masker may be nil.
func NewExcerpt(limit int, masker *mask.Masker) *Excerpt {
	return &Excerpt{half: limit / 2, masker: masker}
}

func (e *Excerpt) Write(p []byte) (int, error) {
	var masked string
	masked, e.held = e.masker.Split(e.held + string(p))
	e.add(masked)
	return len(p), nil
}

func (e *Excerpt) add(s string) {
	first := min(len(s), e.half-len(e.head))
	e.head, e.tail = e.head+s[:first], e.tail+s[first:]
	if over := len(e.tail) - e.half; over > 0 {
		e.tail, e.dropped = e.tail[over:], e.dropped+int64(over)
	}
}

// String ends the stream, and returns what was kept.
func (e *Excerpt) String() string {
	e.add(e.masker.Mask(e.held))
	e.held = ""
	kept := e.head + e.tail
	if e.dropped > 0 {
		kept = fmt.Sprintf("%s\n[… %s cut …]\n%s", e.head, text.Size(e.dropped), e.tail)
	}
	return strings.ToValidUTF8(kept, "\uFFFD")
}
