package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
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

// An interruption is the cause of a command's context ending on a signal.
type interruption struct{ signal syscall.Signal }

func (i interruption) Error() string { return "interrupted" }

// watchSignals returns a context that SIGINT, SIGTERM or SIGHUP ends, so that a command can clean up.
// A second Ctrl-C ends the process at once. Further SIGTERMs do not, since clients and timeout(1) send
// one straight after their first signal.
func watchSignals(parent context.Context) (ctx context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(parent)
	ending := make(chan os.Signal, 1)
	signal.Notify(ending, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // nohup keeps its meaning
		signal.Notify(ending, syscall.SIGHUP)
	}
	// A closed pipe becomes a failed write, so that the run still ends in order. Ignoring the signal
	// would do that too, but children would inherit it.
	pipes := make(chan os.Signal, 1)
	signal.Notify(pipes, syscall.SIGPIPE)

	var watcher sync.WaitGroup
	watcher.Go(func() {
		select {
		case s := <-ending:
			signal.Reset(syscall.SIGINT)
			number, _ := s.(syscall.Signal)
			cancel(interruption{number})
		case <-ctx.Done():
		}
	})
	return ctx, func() {
		cancel(nil)
		watcher.Wait()
		signal.Stop(ending)
		signal.Stop(pipes)
	}
}

// interruptedBy returns the signal that ended ctx, or 0.
func interruptedBy(ctx context.Context) syscall.Signal {
	i, _ := errors.AsType[interruption](context.Cause(ctx))
	return i.signal
}
