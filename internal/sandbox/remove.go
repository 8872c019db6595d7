package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// locked calls use with the sandbox's entry, under its lock.
func (m *Manager) locked(ctx context.Context, cfg *config.Loaded, ref Ref, use func(entry) error) error {
	id, err := m.identify(cfg, ref)
	if err != nil {
		return err
	}
	unlock, err := m.lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	e, err := m.get(ctx, id)
	if err == nil && e == nil {
		e, err = m.find(ctx, cfg, id)
	}
	if err == nil && e.Located {
		_, err = m.settle(ctx, e, m.engineOf(cfg, config.Pool{Provider: e.Engine.Provider}))
	}
	if err != nil {
		return err
	}
	rules := Rules(cfg)
	e.Exclude, e.Caches, e.MaxFiles, e.MaxSize = rules.Exclude, rules.Caches, rules.MaxFiles, rules.MaxSize
	return use(*e)
}

// visit calls use with a sandbox's workspace, on a connection of its own that serves nothing. If there is
// no environment the session is nil.
func (m *Manager) visit(ctx context.Context, e entry, options workspace.Options, use func(*workspace.Workspace, *wire.Session) error) error {
	options.History, options.InPlace = m.history(e.identity), e.Bind != ""
	if e.Tenant != "" || e.Project == "" || options.InPlace {
		options.Project = nil
	} else if options.Project == nil {
		options.Project = workspace.NewProject(e.Project, "", m.options.Store.Records()).KnownAs(e.projectID())
	}
	if e.Phase == ready {
		session, _, err := m.dial(ctx, e.Engine, e.spec(ctx))
		if err != nil && !errors.Is(err, errVanished) {
			return err
		}
		if options.Session = session; session != nil {
			defer session.Close()
		}
	}
	return use(workspace.New(options, workspace.Settings{Rules: e.rules()}), options.Session)
}

// save stores all that must outlive an environment, and reads it back: the workspace and the home folder.
func (m *Manager) save(ctx context.Context, e entry) error {
	if e.Phase != ready {
		return nil
	}
	if e.Setup != "" {
		if err := m.endSetup(ctx, e.identity); err != nil {
			return err
		}
		now, err := m.get(ctx, e.identity)
		if err != nil || now == nil {
			return err
		}
		e.Setup = now.Setup
	}
	reached := false
	err := m.visit(ctx, e, workspace.Options{}, func(w *workspace.Workspace, session *wire.Session) error {
		reached = session != nil
		if !reached {
			return nil
		}
		// A folder of the host's stays where it is.
		if e.Bind == "" {
			if err := w.Adopt(ctx); err != nil {
				return err
			}
			if err := w.SaveVerified(ctx, workspace.Cause{Summary: "before the sandbox stopped"}); err != nil {
				return err
			}
		}
		return m.saveHome(ctx, e, session)
	})
	// One that can never start again must not block the sandbox for good. Its workspace is the host's folder.
	if err != nil && !reached && ctx.Err() == nil && e.lacksBoundPath() {
		return m.markHomeBehind(ctx, e)
	}
	return err
}

// lacksBoundPath reports whether the host no longer has the bound folder, or a file that was mounted read-only in it.
func (e entry) lacksBoundPath() bool {
	missing := func(path string) bool {
		_, err := os.Stat(filepath.Join(e.Bind, path))
		return err != nil
	}
	return e.Bind != "" && (missing(".") || slices.ContainsFunc(e.Protected, func(p protection) bool { return p.File != "" && missing(p.Path) }))
}

// evict removes an environment after a checkpoint, so that the next call brings it back.
func (m *Manager) evict(ctx context.Context, e entry) error {
	if err := m.save(ctx, e); err != nil {
		return err
	}
	if err := m.deleteEnvironment(ctx, e); err != nil {
		return err
	}
	return m.amend(ctx, e, func(e *entry) { e.Phase = dormant })
}

func (m *Manager) disconnect(id identity) {
	m.mu.Lock()
	conn := m.boxes[id]
	m.mu.Unlock()
	if conn != nil {
		conn.flushHooks()
		conn.close()
	}
}

func (m *Manager) deleteEnvironment(ctx context.Context, e entry) error {
	m.disconnect(e.identity)
	if e.Phase == dormant {
		return nil
	}
	p, err := m.provider(e.Engine)
	if err != nil {
		return err
	}
	return p.Destroy(ctx, e.Key)
}

// forget deletes what there is of a sandbox that has no environment.
func (m *Manager) forget(ctx context.Context, cfg *config.Loaded, e entry) error {
	if err := m.dropView(ctx, cfg, e); err != nil {
		return err
	}
	m.mu.Lock()
	delete(m.used, e.identity)
	m.mu.Unlock()
	if err := m.deleteHome(ctx, e.identity); err != nil {
		return err
	}
	if err := m.history(e.identity).Delete(ctx); err != nil {
		return err
	}
	return m.entries().Delete(ctx, e.Tenant, e.id())
}

// Destroy destroys a sandbox with its history and home folder, whatever work is in it: see [Manager.Unapplied].
func (m *Manager) Destroy(ctx context.Context, cfg *config.Loaded, ref Ref) (Info, error) {
	var notes []string
	info, err := m.halting(ctx, cfg, ref, func(e entry) error {
		// An engine that is gone for good must not hold the name for ever.
		if e.Phase != dormant && e.Engine.Address != "" && !m.configured(cfg, e) {
			if _, err := m.census().list(ctx, e.Engine); err != nil && ctx.Err() == nil {
				notes, e.Phase = []string{fmt.Sprintf("Its environment, %s in %s, could not be reached and is left there: %v", e.Key, e.Engine.Provider, err)}, dormant
			}
		}
		return m.remove(ctx, cfg, e)
	})
	info.Notes = notes
	return info, err
}

func (m *Manager) remove(ctx context.Context, cfg *config.Loaded, e entry) error {
	if err := m.deleteEnvironment(ctx, e); err != nil {
		return err
	}
	// Only the history shows that an apply whose process died was complete.
	if e.Tenant == "" && e.Project != "" {
		m.recoverProject(ctx, workspace.NewProject(e.Project, "", m.options.Store.Records()).KnownAs(e.projectID()), e.rules())
	}
	if err := m.forget(ctx, cfg, e); err != nil {
		return err
	}
	m.announceRemoval(ctx, cfg, e)
	return nil
}

func (m *Manager) announceRemoval(ctx context.Context, cfg *config.Loaded, e entry) {
	m.options.Observer.Removed(ctx, e.info())
	// Clean-up reaches other projects too, and these are not their hooks.
	if e.Scope == scopeOf(cfg) && e.Phase != dormant {
		m.runHook(ctx, cfg, cfg.Config.Hooks.OnDestroy, event{Type: "destroy", Sandbox: e.Name, Key: e.Key})
	}
}

// Unapplied returns the work that removing a sandbox would lose. It makes no environment. A workspace
// that is past a limit cannot tell, and gives errs.LimitExceeded.
func (m *Manager) Unapplied(ctx context.Context, cfg *config.Loaded, ref Ref) (work workspace.Work, err error) {
	git, err := m.gitSettings(ctx, cfg, ref.Tenant)
	if err != nil {
		return work, err
	}
	// While an environment is being made all work is in the history, and the lock may be held for long.
	if id, err := m.identify(cfg, ref); err == nil {
		if e, err := m.get(ctx, id); err == nil && e != nil && e.Phase == making {
			if work, err := m.unapplied(ctx, cfg, *e, git.Ignore); err == nil {
				return work, nil
			}
		}
	}
	err = m.locked(ctx, cfg, ref, func(e entry) error {
		work, err = m.unapplied(ctx, cfg, e, git.Ignore)
		return err
	})
	return work, err
}

func (m *Manager) unapplied(ctx context.Context, cfg *config.Loaded, e entry, ignore []string) (work workspace.Work, err error) {
	custom, err := m.custom(ctx, cfg, e)
	if err != nil && !custom.OwnsFolder() {
		return work, err
	}
	options := workspace.Options{Ignore: ignore, Custom: custom}
	if e.Scope == scopeOf(cfg) {
		options.Project = m.Project(cfg) // Its index saves reading every file.
	}
	err = m.visit(ctx, e, options, func(w *workspace.Workspace, _ *wire.Session) error {
		work, err = w.Unapplied(ctx)
		return err
	})
	return work, err
}

// Stop ends a sandbox's processes and keeps its files. The next call starts it again.
func (m *Manager) Stop(ctx context.Context, cfg *config.Loaded, ref Ref) (Info, error) {
	return m.halting(ctx, cfg, ref, func(e entry) error { return m.halt(ctx, e) })
}

func (m *Manager) halt(ctx context.Context, e entry) error {
	if e.Phase == dormant {
		return nil
	}
	p, err := m.provider(e.Engine)
	if err != nil {
		return err
	}
	if e.Setup != "" {
		_ = m.endSetup(ctx, e.identity) // Stopping ends it too, only without taking back what it wrote.
	}
	if m.properties(e).StopLosesFiles {
		// A guest of another version cannot be saved, and stopping it is the only way on.
		if err := m.save(ctx, e); err != nil && !errors.Is(err, wire.ErrVersion) {
			return errs.ClassOf(err).Errorf("stopping the sandbox %q would lose its files, and they could not be saved: %w", e.Name, err)
		}
	}
	// A container with a folder of the host's may not start again: see [entry.lacksBoundPath].
	if e.Bind != "" && !m.properties(e).OnHost {
		if running, _ := m.census().running(ctx, e); running {
			_ = m.save(ctx, e) // Stopping itself loses nothing.
		}
	}
	m.disconnect(e.identity)
	return p.Stop(ctx, e.Key)
}

// History returns a sandbox's history without starting it.
func (m *Manager) History(ctx context.Context, cfg *config.Loaded, ref Ref) (workspace.History, error) {
	id, err := m.identify(cfg, ref)
	if err != nil {
		return workspace.History{}, err
	}
	e, err := m.get(ctx, id)
	if err == nil && e == nil {
		err = notFound(ref.Name)
	}
	return m.history(id), err
}
