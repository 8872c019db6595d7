package sandbox

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/record"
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
	m.mu.Lock()
	all := maps.Clone(m.used)
	maps.Copy(all, m.boxes)
	m.mu.Unlock()
	boxes := slices.Collect(maps.Values(all))
	failures := make([]error, len(boxes))
	var group sync.WaitGroup
	for i, conn := range boxes {
		group.Go(func() { failures[i] = m.finish(ctx, conn, ending, current) })
	}
	group.Wait()
	return errors.Join(failures...)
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
	conn.flushHooks()
	if alive && (isRun || m.options.Shared) {
		err = errors.Join(err, lastCheckpoint(ctx, conn, cfg.Config.Lifecycle.Snapshot))
	}
	if isRun && ending.Err != nil {
		m.runHook(ctx, cfg, cfg.Config.Hooks.OnError, event{Type: "error", Sandbox: conn.Name, Key: conn.Key, Error: maskSecrets(cfg, ending.Err.Error())})
	}
	if errors.Is(err, wire.ErrLost) {
		err = nil // It was stopped or removed meanwhile.
	}
	if alive {
		conn.touch(ctx)
	}
	conn.close()
	doomed := isRun && ending.destroys(cfg) && (current == nil || ending.destroys(current))
	return errors.Join(err, m.depart(ctx, cfg, conn.entry, doomed))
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

// depart removes a sandbox that is to go if no other process uses it, and else leaves that to the last one.
func (m *Manager) depart(ctx context.Context, cfg *config.Loaded, left entry, doomed bool) error {
	if e, err := m.get(ctx, left.identity); err != nil || e == nil || !doomed && !e.DeleteWhenUnused {
		return err
	}
	unlock, err := m.lock(ctx, left.identity)
	if err != nil {
		return err
	}
	defer unlock()
	e, err := m.get(ctx, left.identity)
	if err != nil || e == nil || e.Key != left.Key || !e.CreatedAt.Equal(left.CreatedAt) {
		return err
	}
	if gone, err := m.removeIfUnused(ctx, cfg, *e); err != nil || gone {
		return err
	}
	return m.amend(ctx, *e, func(e *entry) { e.DeleteWhenUnused = true })
}

func (m *Manager) removeIfUnused(ctx context.Context, cfg *config.Loaded, e entry) (bool, error) {
	unlock, err := m.options.Store.Records().TryLock(ctx, e.usersLock(), record.Exclusive)
	if unlock == nil {
		return false, err
	}
	defer unlock()
	return true, m.remove(ctx, cfg, e)
}

// Completed is called when a command has ended and its result is in hand. It removes a oneshot sandbox,
// unless another command is still running in it, and reports whether it did.
func (m *Manager) Completed(ctx context.Context, conn *Conn) (removed bool, err error) {
	// The configuration may have changed since the connection was made.
	if cmp.Or(conn.entry.Choices.Lifecycle, conn.Config().Config.Lifecycle.Policy) != config.LifecycleOneshot {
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
