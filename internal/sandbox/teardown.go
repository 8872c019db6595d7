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
		return m.stop(ctx, r)
	})
}

// Destroy destroys a sandbox with its history and home folder, whatever work is in it: see [Manager.Unapplied].
func (m *Manager) Destroy(ctx context.Context, cfg *config.Loaded, ref Ref) (Info, error) {
	var notes []string
	info, err := m.interrupt(ctx, cfg, ref, func(r record) error {
		// An engine that is gone for good must not hold the name for ever.
		if r.Phase != evicted && r.Engine.Address != "" && !m.engines.inSomePool(cfg, r) {
			if _, err := m.engines.newListing().environments(ctx, r.Engine); err != nil && ctx.Err() == nil {
				notes = []string{fmt.Sprintf("Its environment, %s in %s, could not be reached and is left there: %v", r.Key, r.Engine.Provider, err)}
				r.Phase = evicted
			}
		}
		return m.destroy(ctx, cfg, r)
	})
	if err == nil {
		m.trimAfterDestroy(ctx, cfg, ref.Tenant)
	}
	info.Notes = notes
	return info, err
}

// interrupt calls act under a sandbox's lock. A process that holds the lock to make the environment gives up.
func (m *Manager) interrupt(ctx context.Context, cfg *config.Loaded, ref Ref, act func(record) error) (Info, error) {
	id, err := m.identify(cfg, ref)
	if err != nil {
		return Info{}, err
	}
	// A full disk can refuse this lock, and must not keep a sandbox from being destroyed.
	if release, err := m.records.share(ctx, interruptLock, id); err == nil {
		defer release()
	}
	before, _ := m.records.get(ctx, id) // The next step meets the same failure.
	r, unlock, err := m.lockRecord(ctx, cfg, id)
	if errors.Is(err, errs.NotFound) && before != nil && before.Phase == making {
		return m.info(*before), nil // The process that was making it has destroyed it.
	}
	if err != nil {
		return Info{}, err
	}
	defer unlock()
	return m.info(r), act(r)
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

// The functions below need the sandbox's lock.

// stop ends the processes of an environment. Where that loses its files, it saves them first.
func (m *Manager) stop(ctx context.Context, r record) error {
	if r.Phase == evicted {
		return nil
	}
	p, err := m.engines.open(r.Engine)
	if err != nil {
		return err
	}
	if r.Setup != "" {
		_ = m.records.interruptSetup(ctx, r.identity) // Stopping ends it too, only without taking back what it wrote.
	}
	properties := m.engines.properties(r.Engine)
	if properties.StopLosesFiles {
		if err := m.save(ctx, r); err != nil {
			return errs.ClassOf(err).Errorf("stopping the sandbox %q would lose its files, and they could not be saved: %w", r.Name, err)
		}
	}
	// A container with a folder of the host's may not start again: see [record.lacksBoundPath].
	if r.Bind != "" && !properties.OnHost {
		if running, _ := m.engines.newListing().running(ctx, r); running {
			_ = m.save(ctx, r) // Stopping itself loses nothing.
		}
	}
	m.connections.disconnect(r.identity)
	return p.Stop(ctx, r.Key)
}

// evict saves an environment and deletes it. The next call rebuilds it. One that cannot be saved is kept.
func (m *Manager) evict(ctx context.Context, r record) error {
	if err := m.save(ctx, r); err != nil {
		return err
	}
	if err := m.deleteEnvironment(ctx, r); err != nil {
		return err
	}
	return m.records.update(ctx, r, func(r *record) { r.Phase = evicted })
}

// evictAndAnnounce is for an environment that no successor with the same workspace replaces at once.
func (m *Manager) evictAndAnnounce(ctx context.Context, cfg *config.Loaded, r record) error {
	if err := m.evict(ctx, r); err != nil {
		return err
	}
	m.options.Removed(ctx, m.info(r))
	m.hooks.onDestroy(ctx, cfg, r)
	return nil
}

// destroy deletes all that there is of a sandbox. The record goes last, so that if this process dies, another
// finds it: see [Manager.destroyIfNoHistory].
func (m *Manager) destroy(ctx context.Context, cfg *config.Loaded, r record) error {
	if err := m.deleteEnvironment(ctx, r); err != nil {
		return err
	}
	m.options.Removed(ctx, m.info(r))
	// Only the history shows that an apply whose process died was complete.
	m.recoverApply(ctx, m.projects.ofRecord(r), r.rules())
	if err := m.views.destroy(ctx, cfg, r); err != nil {
		return err
	}
	m.connections.forget(r.identity)
	if err := m.homes.delete(ctx, r.identity); err != nil {
		return err
	}
	if err := m.records.history(r.identity).Delete(ctx); err != nil {
		return err
	}
	if err := m.records.table().Delete(ctx, r.Tenant, r.id()); err != nil {
		return err
	}
	m.hooks.onDestroy(ctx, cfg, r)
	return nil
}

// deleteEnvironment saves nothing, and leaves the record as it is.
func (m *Manager) deleteEnvironment(ctx context.Context, r record) error {
	m.connections.disconnect(r.identity)
	if r.Phase == evicted {
		return nil
	}
	p, err := m.engines.open(r.Engine)
	if err != nil {
		return err
	}
	return p.Destroy(ctx, r.Key)
}

// save stores all that must outlive an environment, and reads it back: the workspace and the home folder.
func (m *Manager) save(ctx context.Context, r record) error {
	if r.Phase != ready {
		return nil
	}
	if r.Setup != "" {
		if err := m.records.interruptSetup(ctx, r.identity); err != nil {
			return err
		}
		now, err := m.records.get(ctx, r.identity)
		if err != nil || now == nil {
			return err
		}
		r.Setup = now.Setup
	}
	session, err := m.dialToSave(ctx, r)
	switch {
	case errors.Is(err, errEnvironmentGone):
		return nil
	case err != nil && ctx.Err() == nil && r.lacksBoundPath():
		// It can never start again, and must not block the sandbox for good. Its workspace is the host's folder.
		return m.homes.markBehind(ctx, r)
	case err != nil:
		return err
	}
	defer session.Close()

	// A folder of the host's stays where it is, and needs no saving.
	if r.Bind == "" {
		options := m.workspaceOptions(r, m.projects.ofRecord(r))
		options.Session = session
		w := workspace.New(options, workspace.Settings{Rules: r.rules()})
		if err := w.Adopt(ctx); err != nil {
			return err
		}
		if err := w.SaveVerified(ctx, workspace.Cause{Summary: "before the sandbox stopped"}); err != nil {
			return err
		}
	}
	return m.homes.save(ctx, r, session)
}
