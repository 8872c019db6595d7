package sandbox

import (
	"context"
	"errors"
	"fmt"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// Stop ends a sandbox's processes and keeps its files. The next call starts it again.
func (m *Manager) Stop(ctx context.Context, cfg *config.Loaded, ref Ref) (Info, error) {
	return m.interrupt(ctx, cfg, ref, func(r record) error { return m.stop(ctx, r) })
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
		// A guest of another version cannot be saved, and stopping it is the only way on.
		if err := m.save(ctx, r); err != nil && !errors.Is(err, wire.ErrVersion) {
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
	m.options.Observer.Removed(ctx, m.info(r))
	m.hooks.onDestroy(ctx, cfg, r)
	return nil
}

// destroy deletes all that there is of a sandbox. The record goes last, so that if this process dies, another
// finds it: see [Manager.destroyIfNoHistory].
func (m *Manager) destroy(ctx context.Context, cfg *config.Loaded, r record) error {
	if err := m.deleteEnvironment(ctx, r); err != nil {
		return err
	}
	m.options.Observer.Removed(ctx, m.info(r))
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
	session, _, err := m.engines.dial(ctx, r.Engine, r.spec(ctx))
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
