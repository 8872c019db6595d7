package cli

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"sync"
	"syscall"
)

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
