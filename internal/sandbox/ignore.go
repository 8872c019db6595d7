package sandbox

import (
	"context"

	"sandbox-mcp/internal/config"
)

// GlobalIgnore returns the global ignore patterns of this machine's user.
func (m *Manager) GlobalIgnore(ctx context.Context, cfg *config.Loaded) ([]string, error) {
	git, err := m.gitSettings(ctx, cfg, "")
	return git.Ignore, err
}
