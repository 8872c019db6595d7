package sandbox

import (
	"context"
	"sync"
	"time"

	recordstore "sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

// The locks of a sandbox hold across processes, and end with the process that has them. Their names are
// shared with other versions of the program. The order is sandboxLock first, and then any one of usersLock,
// setupLock and a pool's lock. Nobody waits to have interruptLock alone, so it can be shared at any point.
const (
	// sandboxLock is held to make, connect to, stop, evict or destroy the sandbox.
	sandboxLock = "sandbox/"
	// usersLock is shared by the processes that are connected. It is taken or tried only under sandboxLock.
	usersLock = "users/"
	// setupLock is held while the set-up runs. A holder never waits for sandboxLock.
	setupLock = "setup/"
	// interruptLock is shared by those who wait for sandboxLock or setupLock, and want its holder to give up.
	// A first copy or a set-up may never end by itself.
	interruptLock = "halt/"
	// askLock makes those who try interruptLock take turns, or they would take each other for a waiter.
	askLock = "ask-halt/"
)

// interruptPoll is how often a long step looks at interruptLock.
const interruptPoll = time.Second

var errInterrupted = errs.Unavailable.Errorf("the sandbox was stopped, restored, rebuilt or removed while it was being set up; call again")

func (id identity) lockName(lock string) string { return lock + id.id() + "/" + id.Tenant }

func (rs records) lock(ctx context.Context, lock string, id identity) (unlock func(), err error) {
	return rs.store.Records().Lock(ctx, id.lockName(lock), recordstore.Exclusive)
}

func (rs records) share(ctx context.Context, lock string, id identity) (unlock func(), err error) {
	return rs.store.Records().Lock(ctx, id.lockName(lock), recordstore.Shared)
}

// tryLock returns a nil unlock if the lock is taken, and with an error.
func (rs records) tryLock(ctx context.Context, lock string, id identity) (unlock func(), err error) {
	return rs.store.Records().TryLock(ctx, id.lockName(lock), recordstore.Exclusive)
}

// isHeld reports whether any process holds a lock. With an error it reports true.
func (rs records) isHeld(ctx context.Context, lock string, id identity) (bool, error) {
	unlock, err := rs.tryLock(ctx, lock, id)
	if unlock != nil {
		unlock()
	}
	return unlock == nil, err
}

func (rs records) interruptWanted(ctx context.Context, id identity) bool {
	unlock, err := rs.lock(ctx, askLock, id)
	if err != nil {
		return false
	}
	defer unlock()
	held, err := rs.isHeld(ctx, interruptLock, id)
	return held && err == nil
}

// untilInterrupted returns a context that ends with errInterrupted once any process holds interruptLock.
func (rs records) untilInterrupted(ctx context.Context, id identity) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(interruptPoll):
			}
			if rs.interruptWanted(ctx, id) {
				cancel(errInterrupted)
			}
		}
	})
	return ctx, func() {
		cancel(nil)
		watcher.Wait()
	}
}

// interruptSetup ends a run of the set-up in any process, and waits until it has taken back what it wrote.
func (rs records) interruptSetup(ctx context.Context, id identity) error {
	release, err := rs.share(ctx, interruptLock, id)
	if err != nil {
		return err
	}
	defer release()
	unlock, err := rs.lock(ctx, setupLock, id)
	if err == nil {
		unlock()
	}
	return err
}
