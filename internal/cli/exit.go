package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/gate"
	"sandbox-mcp/internal/text"
)

const (
	exitFailure = 1
	// exitNotRun is any failure of ours in a command that passes another's exit code through, where
	// the low codes would be mistaken for that one's.
	exitNotRun = 125
	exitSignal = 128

	// Keys of cobra.Command.Annotations.
	passesExitCode   = "passes-exit-code"
	stdoutIsProtocol = "stdout-is-protocol"
)

// exitClasses lists the classes of failure in the order of their exit codes, from exitFailure.
func exitClasses() []errs.Class {
	return []errs.Class{
		errs.Internal, errs.InvalidArgument, errs.NotFound, errs.Denied, errs.ApprovalRequired,
		errs.Conflict, errs.LimitExceeded, errs.Unavailable, errs.Corrupt,
	}
}

func exitCodeOf(class errs.Class) int {
	for i, c := range exitClasses() {
		if c == class {
			return exitFailure + i
		}
	}
	return exitFailure
}

// An exitStatus is the error of a command that has printed all there is to say.
type exitStatus int

func (e exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

// A failure is the JSON form of an error.
type failure struct {
	Code     errs.Class `json:"code"`
	Message  string     `json:"message"`
	Approval string     `json:"approval,omitempty"`
}

func failureOf(err error) failure {
	f := failure{Code: errs.ClassOf(err), Message: err.Error()}
	if waiting, ok := errors.AsType[*gate.ApprovalError](err); ok {
		f.Approval = waiting.ID
	}
	return f
}

// finish reports how a command ended, and returns the exit code.
func (a *app) finish(ctx context.Context, cmd *cobra.Command, err error) int {
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	code := exitCodeOf(errs.ClassOf(err))
	if annotated(cmd, passesExitCode) {
		code = exitNotRun
	}
	if signal := interruptedBy(ctx); signal != 0 {
		code = exitSignal + int(signal)
		if errors.Is(err, context.Canceled) {
			err = errs.Unavailable.Errorf("%w", context.Cause(ctx))
		}
	}
	fmt.Fprintf(a.stderr, "%s: %s\n", program, text.Visible(err.Error()))
	if a.json && !annotated(cmd, stdoutIsProtocol) {
		_ = a.printJSON(failureOf(err)) // standard error has told of the failure
	}
	return code
}

func annotated(cmd *cobra.Command, key string) bool {
	_, ok := cmd.Annotations[key]
	return ok
}

func usageError(cmd *cobra.Command, err error) error {
	return errs.InvalidArgument.Errorf("%s\nSee '%s --help'.", strings.TrimSpace(err.Error()), cmd.CommandPath())
}
