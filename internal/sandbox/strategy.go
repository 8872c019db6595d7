package sandbox

import (
	"context"
	"errors"
	"log/slog"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/strategy"
)

// views is all that the manager knows of custom strategies. Such a strategy makes one view of the project
// for each sandbox, which outlives the sandbox's environments. A built-in strategy has no view.
type views struct {
	programs strategy.Registry
	log      *slog.Logger
}

func (r record) needsView() bool {
	return r.View == nil && r.Strategy != config.StrategyCopyOnWrite && r.Strategy != config.StrategyNone
}

// create puts a new view in r. If the view is a folder, that becomes the workspace.
func (v *views) create(ctx context.Context, cfg *config.Loaded, r *record) error {
	program, err := v.programs.Open(ctx, cfg, r.Strategy)
	if err != nil {
		return err
	}
	view, err := program.Create(ctx, strategy.CreateRequest{SandboxID: r.Key, PlanID: r.id(), Resource: r.Project})
	if err == nil {
		r.View, r.Bind = &view, view.Folder
	}
	return err
}

// open returns a sandbox's view, or nil if it has none. If the program fails, it returns the view with the error.
func (v *views) open(ctx context.Context, cfg *config.Loaded, r record) (custom *workspace.Custom, err error) {
	if r.View != nil {
		custom = &workspace.Custom{Ref: *r.View, Project: r.Project}
		custom.Strategy, err = v.programs.Open(ctx, cfg, r.Strategy)
	}
	return custom, err
}

// destroy has the strategy clean up. If the configuration no longer has the strategy, the view is left where it is.
func (v *views) destroy(ctx context.Context, cfg *config.Loaded, r record) error {
	if r.View == nil {
		return nil
	}
	if _, configured := cfg.Config.Strategies.Custom[r.Strategy]; !configured {
		v.log.Warn("a sandbox's strategy is not configured, so it could not clean up", "sandbox", r.Name, "strategy", r.Strategy, "folder", r.Bind)
		return nil
	}
	program, err := v.programs.Open(ctx, cfg, r.Strategy)
	if err == nil {
		err = program.Cleanup(ctx, *r.View)
	}
	if errors.Is(err, errs.NotFound) {
		return nil
	}
	return err
}
