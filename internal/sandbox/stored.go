package sandbox

import (
	"context"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/workspace"
)

// Scope is what the sandboxes of one project have in common.
func Scope(cfg *config.Loaded) string { return scopeOf(cfg) }

// Names lists the project's sandboxes, also those with no environment. It asks only the store.
func (m *Manager) Names(ctx context.Context, cfg *config.Loaded, tenant string) ([]string, error) {
	entries, err := m.entries().List(ctx, tenant, Scope(cfg)+"/")
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name
	}
	return names, err
}

// SavedWork is [Manager.Unapplied] as of the newest checkpoint. It starts nothing.
func (m *Manager) SavedWork(ctx context.Context, cfg *config.Loaded, ref Ref) (workspace.Work, error) {
	stored, err := m.Stored(ctx, cfg, ref)
	if err != nil {
		return workspace.Work{}, err
	}
	return stored.Unapplied(ctx)
}

// Stored returns a sandbox's workspace with no session, for reading its checkpoints. That neither starts
// the sandbox nor counts as use of it.
func (m *Manager) Stored(ctx context.Context, cfg *config.Loaded, ref Ref) (*workspace.Workspace, error) {
	id, err := m.identify(cfg, ref)
	if err != nil {
		return nil, err
	}
	e, err := m.get(ctx, id)
	if err != nil {
		return nil, err
	}
	if e == nil {
		return nil, notFound(ref.Name)
	}
	git, err := m.gitSettings(ctx, cfg, ref.Tenant)
	if err != nil {
		return nil, err
	}
	options := workspace.Options{History: m.history(id), InPlace: e.Bind != "", Ignore: git.Ignore}
	if ref.Tenant == "" && !options.InPlace {
		options.Project = m.Project(cfg)
	}
	return workspace.New(options, workspace.Settings{Rules: Rules(cfg), Steering: hostPaths(cfg)}), nil
}
