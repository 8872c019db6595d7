package sandbox

import (
	"context"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/workspace"
)

// Recover makes the project whole if a process died while it applied. Call it once the store is open.
// If it fails, each later call that concerns the project tries again, and says so.
func (m *Manager) Recover(ctx context.Context, cfg *config.Loaded) {
	if project := m.Project(cfg); project != nil {
		m.recoverProject(ctx, project, Rules(cfg))
	}
}

func (m *Manager) recoverProject(ctx context.Context, project *workspace.Project, rules folder.Rules) {
	if err := project.Recover(ctx, m.options.Store.Checkpoints(""), rules); err != nil && ctx.Err() == nil {
		m.options.Log.Warn("could not settle an interrupted apply", "error", err)
	}
}

// dropRemnant takes a sandbox with no usable environment. If it has no history either, its process died
// while forking or removing it, and a rebuild would pass the project's files off as its own. It is then
// removed, and the result is nil. The lock is held.
func (m *Manager) dropRemnant(ctx context.Context, cfg *config.Loaded, e entry) (*entry, error) {
	if history, err := m.history(e.identity).Recent(ctx, 1); err != nil || len(history) > 0 {
		return &e, err
	}
	if err := m.deleteEnvironment(ctx, e); err != nil {
		return nil, err
	}
	m.options.Observer.Removed(ctx, e.info())
	return nil, m.forget(ctx, cfg, e)
}
