// Package builtin gives the strategies copy_on_write and none the interface that custom ones have.
package builtin

import (
	"context"
	"errors"
	"io"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/strategy"
)

// Register adds both strategies. Their views are the local person's sandboxes of the configured project.
func Register(registry *strategy.Registry, manager *sandbox.Manager, cfg *config.Loaded) (err error) {
	for _, name := range []string{config.StrategyCopyOnWrite, config.StrategyNone} {
		own := *cfg
		own.Config.Workspace.Strategy = name
		err = errors.Join(err, registry.Register(name, adapter{manager, &own}))
	}
	return err
}

type adapter struct {
	manager *sandbox.Manager
	cfg     *config.Loaded
}

func (a adapter) open(ctx context.Context, ref strategy.Ref) (*sandbox.Box, error) {
	return a.manager.Open(ctx, a.cfg, sandbox.Ref{Name: ref.PlanID()})
}

func (a adapter) Create(ctx context.Context, request strategy.CreateRequest) (strategy.Ref, error) {
	box, err := a.manager.Create(ctx, a.cfg, sandbox.Ref{Name: request.PlanID}, sandbox.Choices{})
	if err != nil {
		return strategy.Ref{}, err
	}
	var folder string
	if box.InPlace {
		folder = a.cfg.Config.Workspace.Source.Path
	}
	return strategy.NewRef(box.Key, box.Name, folder, map[string]string{"provider": box.Provider}), nil
}

func (a adapter) Read(ctx context.Context, ref strategy.Ref, path string) ([]byte, error) {
	box, err := a.open(ctx, ref)
	if err != nil {
		return nil, err
	}
	content, _, err := wire.Open(ctx, box.Session, wire.OpenRequest{Path: wire.Path{Name: path}})
	if err != nil {
		return nil, err
	}
	defer content.Close()
	data, err := io.ReadAll(io.LimitReader(content, wire.MaxEdit+1))
	if len(data) > wire.MaxEdit {
		return nil, errs.LimitExceeded.Errorf("%q is too large to read whole; use the read tool", path)
	}
	return data, err
}

func (a adapter) Write(ctx context.Context, ref strategy.Ref, path string, content []byte) (tree.Change, error) {
	if !tree.ValidPath(path) {
		return tree.Change{}, errs.InvalidArgument.Errorf("%q is not a path inside the workspace", path)
	}
	box, err := a.open(ctx, ref)
	if err != nil {
		return tree.Change{}, err
	}
	written, err := wire.Write.Call(ctx, box.Session, wire.WriteRequest{Path: wire.Path{Name: path}, Content: content})
	if err == nil {
		_, err = box.Workspace.Record(ctx, workspace.Cause{Summary: "write: " + path})
	}
	if written.Created {
		return tree.Change{Path: path, Operation: tree.Added}, err
	}
	return tree.Change{Path: path, Operation: tree.Modified}, err
}

func (a adapter) Diff(ctx context.Context, ref strategy.Ref) (strategy.Diff, error) {
	diff := strategy.Diff{SandboxID: ref.SandboxID()}
	err := a.use(ctx, ref, func(w *workspace.Workspace) error {
		return w.Diff(ctx, workspace.DiffRequest{}, func(d *workspace.Difference) error {
			diff.Entries = d.Changed
			return nil
		})
	})
	return diff, err
}

func (a adapter) use(ctx context.Context, ref strategy.Ref, use func(*workspace.Workspace) error) error {
	box, err := a.open(ctx, ref)
	if err != nil {
		return err
	}
	return use(box.Workspace)
}

func (a adapter) Commit(ctx context.Context, ref strategy.Ref) error {
	return a.use(ctx, ref, func(w *workspace.Workspace) error {
		_, err := w.Apply(ctx, workspace.ApplyRequest{}, workspace.Cause{})
		return err
	})
}

func (a adapter) Rollback(ctx context.Context, ref strategy.Ref) error {
	return a.RestoreCheckpoint(ctx, ref, workspace.NameBase)
}

func (a adapter) Checkpoint(ctx context.Context, ref strategy.Ref, name string) error {
	return a.use(ctx, ref, func(w *workspace.Workspace) error {
		_, _, err := w.Snapshot(ctx, workspace.SnapshotRequest{Label: name}, workspace.Cause{})
		return err
	})
}

func (a adapter) RestoreCheckpoint(ctx context.Context, ref strategy.Ref, name string) error {
	return a.use(ctx, ref, func(w *workspace.Workspace) error {
		_, err := w.Restore(ctx, workspace.RestoreRequest{Checkpoint: name}, workspace.Cause{})
		return err
	})
}

func (a adapter) Cleanup(ctx context.Context, ref strategy.Ref) error {
	if _, err := a.manager.Remove(ctx, a.cfg, sandbox.Ref{Name: ref.PlanID()}); !errors.Is(err, errs.NotFound) {
		return err
	}
	return nil
}
