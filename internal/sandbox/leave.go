package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// Stop ends a sandbox's processes and keeps its files. The next call starts it again.
func (m *Manager) Stop(ctx context.Context, cfg *config.Loaded, ref Ref) (Info, error) {
	return m.interrupt(ctx, cfg, ref, func(r record) error {
		if r.Image != "" {
			// A full disk must not keep a sandbox from being stopped.
			_ = m.records.update(ctx, r, func(r *record) { r.MayRebuild = true })
		}
		return m.teardown.stop(ctx, r)
	})
}

// Destroy destroys a sandbox with its history and home folder, whatever work is in it: see [Reader.Unapplied].
func (m *Manager) Destroy(ctx context.Context, cfg *config.Loaded, ref Ref) (Info, error) {
	var notes []string
	info, err := m.interrupt(ctx, cfg, ref, func(r record) error {
		// An engine that is gone for good must not hold the name for ever.
		if r.Phase != evicted && r.Engine.Address != "" && !m.engines.inSomePool(cfg, r) {
			if _, err := m.engines.newListing().environments(ctx, r.Engine); err != nil && ctx.Err() == nil {
				notes = []string{fmt.Sprintf("Its environment, %s in %s, could not be reached and is left there for `sandbox-mcp gc`: %v", r.Key, r.Engine.Provider, err)}
				_ = m.records.leave(ctx, r, true) // A full disk must not keep a sandbox from being destroyed.
				r.Phase = evicted
			}
		}
		return m.teardown.destroy(ctx, cfg, r)
	})
	if err == nil {
		m.limits.trimAfterDestroy(ctx, cfg, ref.Tenant)
	}
	info.Notes = notes
	return info, err
}

// interrupt calls act under a sandbox's lock. A process that holds the lock to make the environment gives up.
func (m *Manager) interrupt(ctx context.Context, cfg *config.Loaded, ref Ref, act func(record) error) (Info, error) {
	id, err := m.finder.identify(cfg, ref)
	if err != nil {
		return Info{}, err
	}
	// A full disk can refuse this lock, and must not keep a sandbox from being destroyed.
	if release, err := m.records.share(ctx, interruptLock, id); err == nil {
		defer release()
	}
	before, _ := m.records.get(ctx, id) // The next step meets the same failure.
	r, unlock, err := m.finder.lockRecord(ctx, cfg, id)
	if errors.Is(err, errs.NotFound) && before != nil && before.Phase == making {
		return m.engines.info(*before), nil // The process that was making it has destroyed it.
	}
	if err != nil {
		return Info{}, err
	}
	defer unlock()
	return m.engines.info(r), act(r)
}

// An Ending is how a run ended. The zero value is a normal finish.
type Ending struct {
	Err     error // the run failed
	Aborted bool  // the user interrupted it
}

// Finish ends this process's use of its sandboxes, as their lifecycle says. In a process that is no run
// it only delivers the last file events. Current is the configuration as it stands, or nil if that cannot be
// read: the end of a run destroys nothing that it would keep.
func (m *Manager) Finish(ctx context.Context, ending Ending, current *config.Loaded) error {
	conns := m.connections.all()
	failures := make([]error, len(conns))
	var group sync.WaitGroup
	for i, conn := range conns {
		group.Go(func() { failures[i] = m.finish(m.options.Memory.For(ctx, conn.Tenant), conn, ending, current) })
	}
	group.Wait()
	return errors.Join(failures...)
}

// Abandon stands in for [Manager.Finish] once the store is deleted. It ends the sandboxes whose folders
// went too, and leaves the others to be found by their labels.
func (m *Manager) Abandon(ctx context.Context) {
	for _, conn := range m.connections.all() {
		conn.endIfDeleted(ctx)
	}
}

func (e Ending) destroys(cfg *config.Loaded) bool {
	life := cfg.Config.Lifecycle
	return life.DestroyOnComplete || e.Aborted && life.OnAbort == config.AbortDestroy
}

func (m *Manager) finish(ctx context.Context, conn *Conn, ending Ending, current *config.Loaded) error {
	if conn.Session.AwaitLink(ctx) != nil {
		conn.close() // A later process takes the last checkpoint.
	}
	cfg, isRun, alive := conn.Config(), m.options.Run != "", conn.alive()
	conn.cancelSetup()
	var err error
	if alive && isRun && ending.Aborted {
		_, err = wire.KillOwned.Call(ctx, conn.Session, m.options.Run)
	}
	conn.flushFileHooks()
	conn.finishSavingHome(ctx)
	if alive && (isRun || m.options.Shared) {
		err = errors.Join(err, lastCheckpoint(ctx, conn, cfg.Config.Lifecycle.Snapshot))
	}
	if isRun && ending.Err != nil {
		m.hooks.onError(ctx, cfg, conn.record, ending.Err, conn.SetupSecrets()...)
	}
	if errors.Is(err, wire.ErrLost) {
		err = nil // It was stopped or removed meanwhile.
	}
	if alive {
		conn.recordUse(ctx)
	}
	conn.close()
	destroy := isRun && ending.destroys(cfg) && (current == nil || ending.destroys(current))
	return errors.Join(err, m.teardown.destroyIfLastUser(ctx, cfg, conn.record, destroy))
}

func lastCheckpoint(ctx context.Context, conn *Conn, when string) (err error) {
	switch cause := (workspace.Cause{Summary: "the end of a run"}); when {
	case config.SnapshotEachChange:
		_, err = conn.Workspace.Record(ctx, cause)
	case config.SnapshotAfterRun:
		_, err = conn.Workspace.Save(ctx, checkpoint.Automatic, cause)
	}
	if errors.Is(err, errs.LimitExceeded) && when == config.SnapshotEachChange || errors.Is(err, errs.NotFound) {
		return nil // Each result has said so.
	}
	return err
}

// Completed is called when a command has ended and its result is in hand. It destroys a oneshot sandbox,
// unless another command is still running in it, and reports whether it did.
func (m *Manager) Completed(ctx context.Context, conn *Conn) (removed bool, err error) {
	// The configuration may have changed since the connection was made.
	if cmp.Or(conn.record.Choices.Lifecycle, conn.Config().Config.Lifecycle.Policy) != config.LifecycleOneshot {
		return false, nil
	}
	if guest, err := wire.Info.Call(ctx, conn.Session, wire.None{}); err == nil && guest.Commands > 0 {
		return false, nil
	}
	_, err = m.Destroy(ctx, conn.Config(), conn.Ref)
	if errors.Is(err, errs.NotFound) {
		err = nil
	}
	return err == nil, err
}
