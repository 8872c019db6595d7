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

// watchSignals returns a context that the first SIGINT, SIGTERM or SIGHUP ends, so that a command can
// clean up. A second one has its usual effect.
func watchSignals(parent context.Context) (ctx context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(parent)
	signals := make(chan os.Signal, 1)
	for _, s := range []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP} {
		if !signal.Ignored(s) || s != syscall.SIGHUP { // nohup keeps its meaning
			signal.Notify(signals, s)
		}
	}
	var watcher sync.WaitGroup
	watcher.Go(func() {
		defer signal.Stop(signals)
		select {
		case s := <-signals:
			number, _ := s.(syscall.Signal)
			cancel(interruption{number})
		case <-ctx.Done():
		}
	})
	return ctx, func() {
		cancel(nil)
		watcher.Wait()
	}
}

// interruptedBy returns the signal that ended ctx, or 0.
func interruptedBy(ctx context.Context) syscall.Signal {
	i, _ := errors.AsType[interruption](context.Cause(ctx))
	return i.signal
}
