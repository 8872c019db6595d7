// Package poll helps code that must look again and again, because what it waits for happens in another
// process and sends no event. Every wait here ends with its context.
package poll

import (
	"context"
	"sync"
	"time"
)

// Sleep waits between two looks. It fails if ctx ends first.
func Sleep(ctx context.Context, length time.Duration) error {
	select {
	case <-time.After(length):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Closed reports whether a channel is closed, without waiting.
func Closed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// While returns a context that ends once check fails, with that error as its cause. It calls check after
// each interval. Call stop to end the context, and to wait for a check that is running.
func While(ctx context.Context, interval time.Duration, check func(context.Context) error) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	var checking sync.WaitGroup
	checking.Go(func() {
		for Sleep(ctx, interval) == nil {
			if err := check(ctx); err != nil {
				cancel(err)
			}
		}
	})
	return ctx, func() {
		cancel(nil)
		checking.Wait()
	}
}
