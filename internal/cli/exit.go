package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
)

const (
	exitFailure = 1
	// exitTimedOut is a wait that ran out of time, as with timeout(1).
	exitTimedOut = 124
	// exitNotRun is any failure of ours in a command that passes on another program's exit code.
	// There, a low code would be mistaken for that program's.
	exitNotRun = 125
	exitSignal = 128

	// Keys of cobra.Command.Annotations.
	passesExitCode   = "passes-exit-code"
	stdoutIsProtocol = "stdout-is-protocol"
)

func exitCodeOf(class errs.Class) int {
	// The classes of failure in the order of their exit codes. Any other counts as the first.
	classes := []errs.Class{
		errs.Internal, errs.InvalidArgument, errs.NotFound, errs.Denied, errs.ApprovalRequired,
		errs.Conflict, errs.LimitExceeded, errs.Unavailable, errs.Corrupt,
	}
	return exitFailure + max(slices.Index(classes, class), 0)
}

// An exitStatus is the error of a command that has printed all there is to say.
type exitStatus int

func (e exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

// reportExit reports how a command ended, and returns the exit code.
func reportExit(ctx context.Context, g *globals, cmd *cobra.Command, err error) int {
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if g.stdoutClosed(err) {
		return exitSignal + int(syscall.SIGPIPE)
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
	failure := service.FailureOf(err)
	g.notices(failure)
	g.note("%s: %s", program, failure.Message)
	if g.json && !annotated(cmd, stdoutIsProtocol) {
		_ = g.printJSON(failure) // the failure is on standard error already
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
