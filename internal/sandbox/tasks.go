package sandbox

import (
	"context"
	"sync"

	"sandbox-mcp/internal/support/errs"
)

var errShuttingDown = errs.Unavailable.Errorf("the server is shutting down; call again once it is back")

// tasks owns the manager's goroutines. They outlast the call that starts them, but not the manager.
type tasks struct {
	life    context.Context
	end     context.CancelFunc
	mu      sync.Mutex // keeps start from adding to running while close waits for it
	running sync.WaitGroup
}

func newTasks() *tasks {
	t := &tasks{}
	t.life, t.end = context.WithCancel(context.Background())
	return t
}

// start runs a task with the values of ctx. The task's context ends with the manager, or with cancel.
func (t *tasks) start(ctx context.Context, task func(context.Context)) (cancel context.CancelCauseFunc, _ error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.life.Err() != nil {
		return nil, errShuttingDown
	}
	ctx, cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	t.running.Go(func() {
		defer cancel(nil)
		defer context.AfterFunc(t.life, func() { cancel(errShuttingDown) })()
		task(ctx)
	})
	return cancel, nil
}

func (t *tasks) close() {
	t.mu.Lock()
	t.end()
	t.mu.Unlock()
	t.running.Wait()
}
