package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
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

// finish reports how a command ended, and returns the exit code.
func (a *app) finish(ctx context.Context, cmd *cobra.Command, err error) int {
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if a.readerLeft(err) {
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
	a.notices(failure)
	a.note("%s: %s", program, failure.Message)
	if a.json && !annotated(cmd, stdoutIsProtocol) {
		_ = a.printJSON(failure) // standard error has told of the failure
	}
	return code
}

// readerLeft reports whether err only says that nobody reads standard output any more, as after head.
func (a *app) readerLeft(err error) bool {
	failed, ok := errors.AsType[*fs.PathError](err)
	return ok && failed.Path == a.stdout.Name() && errors.Is(failed, syscall.EPIPE)
}

func annotated(cmd *cobra.Command, key string) bool {
	_, ok := cmd.Annotations[key]
	return ok
}

func usageError(cmd *cobra.Command, err error) error {
	return errs.InvalidArgument.Errorf("%s\nSee '%s --help'.", strings.TrimSpace(err.Error()), cmd.CommandPath())
}
