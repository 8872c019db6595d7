package sandbox

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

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
		group.Go(func() { failures[i] = m.finish(ctx, conn, ending, current) })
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
	cfg, isRun, alive := conn.Config(), m.options.Run != "", conn.alive()
	conn.cancelSetup()
	var err error
	if alive && isRun && ending.Aborted {
		_, err = wire.KillOwned.Call(ctx, conn.Session, m.options.Run)
	}
	conn.flushFileHooks()
	if alive && (isRun || m.options.Shared) {
		err = errors.Join(err, lastCheckpoint(ctx, conn, cfg.Config.Lifecycle.Snapshot))
	}
	if isRun && ending.Err != nil {
		m.hooks.onError(ctx, cfg, conn.record, ending.Err)
	}
	if errors.Is(err, wire.ErrLost) {
		err = nil // It was stopped or removed meanwhile.
	}
	if alive {
		conn.recordUse(ctx)
	}
	conn.close()
	destroy := isRun && ending.destroys(cfg) && (current == nil || ending.destroys(current))
	return errors.Join(err, m.destroyIfLastUser(ctx, cfg, conn.record, destroy))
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

// destroyIfLastUser deals with a sandbox that this process has left, if this run or an earlier one wants it
// destroyed. While other processes use it, that is left to the last of them.
func (m *Manager) destroyIfLastUser(ctx context.Context, cfg *config.Loaded, left record, wanted bool) error {
	if r, err := m.records.get(ctx, left.identity); err != nil || r == nil || !wanted && !r.DeleteWhenUnused {
		return err
	}
	unlock, err := m.records.lock(ctx, sandboxLock, left.identity)
	if err != nil {
		return err
	}
	defer unlock()
	r, err := m.records.get(ctx, left.identity)
	if err != nil || r == nil || r.Key != left.Key || !r.CreatedAt.Equal(left.CreatedAt) {
		return err // The name has another environment by now, which this run did not use.
	}
	used, err := m.records.isHeld(ctx, usersLock, r.identity)
	switch {
	case err != nil:
		return err
	case used:
		return m.records.update(ctx, *r, func(r *record) { r.DeleteWhenUnused = true })
	}
	return m.destroy(ctx, cfg, *r)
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
