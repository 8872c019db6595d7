package sandbox

import (
	"context"
	"errors"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// A teardown takes sandboxes down, in the order that loses no work if the process dies halfway. Its methods need the
// sandbox's lock, apart from destroyIfLastUser and evictAdopted, which take it.
type teardown struct {
	records     records
	engines     *engines
	connections *connections
	projects    *Projects
	homes       homes
	views       *views
	hooks       *hooks
	removed     func(context.Context, Info, bool) // see [Options]
}

// stop ends the processes of an environment. Where that loses its files, it saves them first.
func (td *teardown) stop(ctx context.Context, r record) error {
	if r.Phase == evicted {
		return nil
	}
	p, err := td.engines.open(r.Engine)
	if err != nil {
		return err
	}
	if r.Setup != "" {
		_ = td.records.interruptSetup(ctx, r.identity) // Stopping ends it too, only without taking back what it wrote.
	}
	properties := td.engines.properties(r.Engine)
	if properties.StopLosesFiles {
		if err := td.save(ctx, r); err != nil {
			return errs.ClassOf(err).Errorf("stopping the sandbox %q would lose its files, and they could not be saved: %w", r.Name, err)
		}
	}
	// A container with a folder of the host's may not start again: see [record.lacksBoundPath].
	if r.Bind != "" && !properties.OnHost {
		if running, _ := td.engines.newListing().running(ctx, r); running {
			_ = td.save(ctx, r) // Stopping itself loses nothing.
		}
	}
	td.connections.disconnect(r.identity)
	return p.Stop(ctx, r.Key)
}

// evict saves an environment and deletes it. The next call rebuilds it. One that cannot be saved is kept.
func (td *teardown) evict(ctx context.Context, r record) error {
	if err := td.save(ctx, r); err != nil {
		return err
	}
	if err := td.deleteEnvironment(ctx, r); err != nil {
		return err
	}
	return td.records.update(ctx, r, func(r *record) { r.Phase = evicted })
}

// evictAndAnnounce is for an environment that no successor with the same workspace replaces at once.
func (td *teardown) evictAndAnnounce(ctx context.Context, cfg *config.Loaded, r record) error {
	if err := td.evict(ctx, r); err != nil {
		return err
	}
	td.removed(ctx, td.engines.info(r), false)
	td.hooks.onDestroy(ctx, cfg, r)
	return nil
}

// destroy deletes all that there is of a sandbox. The record goes last, so that if this process dies, another
// finds it: see [teardown.destroyIfNoHistory].
func (td *teardown) destroy(ctx context.Context, cfg *config.Loaded, r record) error {
	if err := td.deleteEnvironment(ctx, r); err != nil {
		return err
	}
	td.removed(ctx, td.engines.info(r), true)
	// Only the history shows that an apply whose process died was complete.
	td.projects.recoverApply(ctx, td.projects.ofRecord(r), r.rules())
	if err := td.views.destroy(ctx, cfg, r); err != nil {
		return err
	}
	td.connections.forget(r.identity)
	if err := td.homes.delete(ctx, r.identity); err != nil {
		return err
	}
	if err := td.records.history(r.identity).Delete(ctx); err != nil {
		return err
	}
	if err := td.records.table().Delete(ctx, r.Tenant, r.id()); err != nil {
		return err
	}
	td.hooks.onDestroy(ctx, cfg, r)
	return nil
}

// deleteEnvironment saves nothing, and leaves the record as it is.
func (td *teardown) deleteEnvironment(ctx context.Context, r record) error {
	td.connections.disconnect(r.identity)
	if r.Phase == evicted {
		return nil
	}
	p, err := td.engines.open(r.Engine)
	if err != nil {
		return err
	}
	if err := r.checkAccount(p); err != nil {
		return err
	}
	return p.Destroy(ctx, r.Key)
}

// save stores all that must outlive an environment, and reads it back: the workspace and the home folder.
func (td *teardown) save(ctx context.Context, r record) error {
	if r.Phase != ready {
		return nil
	}
	if r.Setup != "" {
		if err := td.records.interruptSetup(ctx, r.identity); err != nil {
			return err
		}
		now, err := td.records.get(ctx, r.identity)
		if err != nil || now == nil {
			return err
		}
		r.Setup = now.Setup
	}
	session, err := td.engines.dialToSave(ctx, r)
	switch {
	case errors.Is(err, errEnvironmentGone):
		return nil
	case err != nil && ctx.Err() == nil && r.lacksBoundPath():
		// It can never start again, and must not block the sandbox for good. Its workspace is the host's folder.
		return td.homes.markBehind(ctx, r)
	case err != nil:
		return err
	}
	defer session.Close()

	// A folder of the host's stays where it is, and needs no saving.
	if r.Bind == "" {
		options := td.projects.workspaceOptions(r, td.projects.ofRecord(r))
		options.Session = session
		w := workspace.New(options, workspace.Settings{Rules: r.rules()})
		if err := w.Adopt(ctx); err != nil {
			return err
		}
		if err := w.SaveVerified(ctx, workspace.Cause{Summary: "before the sandbox stopped"}); err != nil {
			return err
		}
	}
	return td.homes.save(ctx, r, session)
}

func (td *teardown) undoCreate(ctx context.Context, cfg *config.Loaded, r record, madeEnvironment, hadHistory bool) error {
	if madeEnvironment {
		if err := td.deleteEnvironment(ctx, r); err != nil {
			return err
		}
	}
	r.Phase = evicted
	if hadHistory {
		return td.records.put(ctx, r)
	}
	return td.destroy(ctx, cfg, r)
}

// destroyIfNoHistory takes a sandbox that has no usable environment, and returns its record. If it has no
// history either, its process died while forking or destroying it, and a rebuild would pass the project's
// files off as its own. It is then destroyed, and the result is nil.
func (td *teardown) destroyIfNoHistory(ctx context.Context, cfg *config.Loaded, r record) (*record, error) {
	if has, err := td.records.hasHistory(ctx, r.identity); err != nil || has {
		return &r, err
	}
	if err := td.deleteEnvironment(ctx, r); err != nil {
		return nil, err
	}
	r.Phase = evicted
	return nil, td.destroy(ctx, cfg, r)
}

// destroyIfLastUser deals with a sandbox that this process has left, if this run or an earlier one wants it
// destroyed. While other processes use it, that is left to the last of them.
func (td *teardown) destroyIfLastUser(ctx context.Context, cfg *config.Loaded, left record, wanted bool) error {
	if r, err := td.records.get(ctx, left.identity); err != nil || r == nil || !wanted && !r.DeleteWhenUnused {
		return err
	}
	unlock, err := td.records.lock(ctx, sandboxLock, left.identity)
	if err != nil {
		return err
	}
	defer unlock()
	r, err := td.records.get(ctx, left.identity)
	if err != nil || r == nil || r.Key != left.Key || !r.CreatedAt.Equal(left.CreatedAt) {
		return err // The name has another environment by now, which this run did not use.
	}
	used, err := td.records.isHeld(ctx, usersLock, r.identity)
	switch {
	case err != nil:
		return err
	case used:
		return td.records.update(ctx, *r, func(r *record) { r.DeleteWhenUnused = true })
	}
	return td.destroy(ctx, cfg, *r)
}
