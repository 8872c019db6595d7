package sandbox

import (
	"context"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/workspace"
)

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
	options := workspace.Options{Thread: m.thread(id), InPlace: e.Bind != "", Ignore: git.Ignore}
	if ref.Tenant == "" && !options.InPlace {
		options.Project = m.Project(cfg)
	}
	return workspace.New(options, workspace.Settings{Rules: Rules(cfg), Steering: hostPaths(cfg)}), nil
}
