package sandbox

import (
	"context"
	"errors"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/strategy"
)

func isCustom(name string) bool {
	return name != config.StrategyCopyOnWrite && name != config.StrategyNone
}

// createView asks a custom strategy for a view, unless the sandbox has one. A view outlives environments.
func (m *Manager) createView(ctx context.Context, cfg *config.Loaded, e *entry) error {
	if !isCustom(e.Strategy) || e.View != nil {
		return nil
	}
	program, err := m.strategies.Open(ctx, cfg, e.Strategy)
	if err != nil {
		return err
	}
	view, err := program.Create(ctx, strategy.CreateRequest{SandboxID: e.Key, PlanID: e.id(), Resource: e.Project})
	if err != nil {
		return err
	}
	e.View, e.Bind = &view, view.Folder
	return m.put(ctx, *e)
}

// custom returns a sandbox's view, or nil if its strategy is built in.
func (m *Manager) custom(ctx context.Context, cfg *config.Loaded, e entry) (custom *workspace.Custom, err error) {
	if e.View != nil {
		custom = &workspace.Custom{Ref: *e.View, Project: e.Project}
		custom.Strategy, err = m.strategies.Open(ctx, cfg, e.Strategy)
	}
	return custom, err
}

// dropView has the strategy clean up. If the configuration no longer has it, the view is left where it is.
func (m *Manager) dropView(ctx context.Context, cfg *config.Loaded, e entry) error {
	if _, configured := cfg.Config.Strategies.Custom[e.Strategy]; e.View == nil || !configured {
		if e.View != nil {
			m.options.Log.Warn("a sandbox's strategy is not configured, so it could not clean up", "sandbox", e.Name, "strategy", e.Strategy, "folder", e.Bind)
		}
		return nil
	}
	custom, err := m.custom(ctx, cfg, e)
	if err == nil {
		err = custom.Cleanup(ctx, custom.Ref)
	}
	if errors.Is(err, errs.NotFound) {
		return nil
	}
	return err
}

// changeStrategy has a sandbox start again from the source, since one kind of workspace cannot continue
// another. The history and the home folder stay. It refuses while there is unapplied work.
func (m *Manager) changeStrategy(ctx context.Context, cfg *config.Loaded, old, want entry) error {
	git, err := m.gitSettings(ctx, cfg, old.Tenant)
	if err != nil {
		return err
	}
	work, err := m.unapplied(ctx, cfg, old, git.Ignore)
	if err != nil {
		return err
	}
	if work.Any() {
		return errs.Conflict.Errorf("the sandbox %q has unapplied work, which a change of strategy would strand; go back to %s and apply it, or remove the sandbox", old.Name, old.Strategy)
	}
	old.Exclude, old.Caches, old.MaxFiles, old.MaxSize = want.Exclude, want.Caches, want.MaxFiles, want.MaxSize
	if err := m.evict(ctx, old); err != nil {
		return err
	}
	// This also drops the approvals, which were given for another kind of workspace.
	m.announceRemoval(ctx, cfg, old)
	// Only the history shows that an apply whose process died was complete.
	m.Recover(ctx, cfg)
	if err := m.history(old.identity).EndStrategy(ctx, old.Strategy, old.Strategy == config.StrategyNone); err != nil {
		return err
	}
	if err := m.dropView(ctx, cfg, old); err != nil {
		return err
	}
	want.Phase = dormant
	return m.put(ctx, want)
}
