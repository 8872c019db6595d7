package sandbox

import (
	"context"
	"errors"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

// A build or a set-up may never end, and its process holds a lock meanwhile. So there are ways to end them.
var (
	errHalted       = errs.Unavailable.Errorf("the sandbox was stopped, restored, rebuilt or removed while it was being set up; call again")
	errShuttingDown = errs.Unavailable.Errorf("the server is shutting down; call again once it is back")
)

const haltPoll = time.Second

// haltLock is shared by those who wait to stop or remove the sandbox, or to end its set-up.
func (id identity) haltLock() string { return "halt/" + id.id() + "/" + id.Tenant }

// halting is [Manager.locked], but does not wait out an environment that is being made.
func (m *Manager) halting(ctx context.Context, cfg *config.Loaded, ref Ref, use func(entry) error) (info Info, _ error) {
	id, err := m.identify(cfg, ref)
	if err != nil {
		return info, err
	}
	unlock, err := m.options.Store.Records().Lock(ctx, id.haltLock(), record.Shared)
	if err == nil { // A full disk must not keep a sandbox from being removed.
		defer unlock()
	}
	before, _ := m.get(ctx, id) // The next step meets the same failure.
	err = m.locked(ctx, cfg, ref, func(e entry) error {
		info = e.info()
		return use(e)
	})
	if errors.Is(err, errs.NotFound) && before != nil && before.Phase == making {
		return before.info(), nil // Its maker has removed it.
	}
	return info, err
}

// haltWanted reports whether a process holds the halt lock. To ask is to hold it for a moment, so those who ask take turns.
func (m *Manager) haltWanted(ctx context.Context, id identity) bool {
	records := m.options.Store.Records()
	endTurn, err := records.Lock(ctx, "ask-"+id.haltLock(), record.Exclusive)
	if err != nil {
		return false
	}
	defer endTurn()
	unlock, err := records.TryLock(ctx, id.haltLock(), record.Exclusive)
	if unlock != nil {
		unlock()
	}
	return unlock == nil && err == nil
}

// untilHalted returns a context that ends with errHalted once any process waits in [Manager.halting] or [Manager.endSetup].
func (m *Manager) untilHalted(ctx context.Context, id identity) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(haltPoll):
			}
			if m.haltWanted(ctx, id) {
				cancel(errHalted)
			}
		}
	})
	return ctx, func() {
		cancel(nil)
		watcher.Wait()
	}
}
