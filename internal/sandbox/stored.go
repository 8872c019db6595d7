package sandbox

import (
	"context"
	"errors"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/workspace"
)

// Names lists the project's sandboxes, also those with no environment. It asks only the store.
func (m *Manager) Names(ctx context.Context, cfg *config.Loaded, tenant string) ([]string, error) {
	all, err := m.records.table().List(ctx, tenant, Scope(cfg)+"/")
	return namesOf(all), err
}

// History returns a sandbox's history without starting it. An unknown sandbox is errs.NotFound, and has an
// empty history with the id that it would have.
func (m *Manager) History(ctx context.Context, cfg *config.Loaded, ref Ref) (workspace.History, error) {
	id, r, err := m.lookUp(ctx, cfg, ref)
	if err == nil && r == nil {
		err = notFound(ref.Name)
	}
	return m.records.history(id), err
}

// Stored returns a sandbox's workspace with no session, for reading its checkpoints. That neither starts
// the sandbox nor counts as use of it.
func (m *Manager) Stored(ctx context.Context, cfg *config.Loaded, ref Ref) (*workspace.Workspace, error) {
	_, r, err := m.lookUp(ctx, cfg, ref)
	if err != nil {
		return nil, err
	}
	if r == nil {
		return nil, notFound(ref.Name)
	}
	git, err := m.projects.gitSettings(ctx, cfg, ref.Tenant)
	if err != nil {
		return nil, err
	}
	options := m.workspaceOptions(*r, m.Project(cfg))
	options.Ignore = git.Ignore
	return workspace.New(options, workspace.Settings{Rules: Rules(cfg), Steering: hostPaths(cfg)}), nil
}

// SavedWork is [Manager.Unapplied] as of the newest checkpoint. It starts nothing.
func (m *Manager) SavedWork(ctx context.Context, cfg *config.Loaded, ref Ref) (workspace.Work, error) {
	stored, err := m.Stored(ctx, cfg, ref)
	if err != nil {
		return workspace.Work{}, err
	}
	return stored.Unapplied(ctx)
}

// Unapplied returns the work that destroying a sandbox would lose. It makes no environment. A workspace
// that is past a limit cannot tell, and gives errs.LimitExceeded.
func (m *Manager) Unapplied(ctx context.Context, cfg *config.Loaded, ref Ref) (workspace.Work, error) {
	id, seen, err := m.lookUp(ctx, cfg, ref)
	if err != nil {
		return workspace.Work{}, err
	}
	// While an environment is being made all work is in the history, and the lock may be held for long.
	if seen != nil && seen.Phase == making {
		if work, err := m.unapplied(ctx, cfg, *seen); err == nil {
			return work, nil
		}
	}
	r, unlock, err := m.lockRecord(ctx, cfg, id)
	if err != nil {
		return workspace.Work{}, err
	}
	defer unlock()
	return m.unapplied(ctx, cfg, r)
}

// unapplied looks at the environment, on a session of its own, or at the history if there is no environment.
func (m *Manager) unapplied(ctx context.Context, cfg *config.Loaded, r record) (none workspace.Work, _ error) {
	git, err := m.projects.gitSettings(ctx, cfg, r.Tenant)
	if err != nil {
		return none, err
	}
	options := m.workspaceOptions(r, m.Project(cfg))
	options.Ignore = git.Ignore
	// If the view is a folder, its files tell without the strategy's program.
	if options.Custom, err = m.views.open(ctx, cfg, r); err != nil && !options.Custom.OwnsFolder() {
		return none, err
	}
	if r.Phase == ready {
		options.Session, _, err = m.engines.dial(ctx, r.Engine, r.spec(ctx))
		if err == nil {
			defer options.Session.Close()
		} else if !errors.Is(err, errEnvironmentGone) {
			return none, err
		}
	}
	return workspace.New(options, workspace.Settings{Rules: r.rules()}).Unapplied(ctx)
}
