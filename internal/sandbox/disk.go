package sandbox

import (
	"context"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// Measured is a [Provider] that can tell what an environment takes on disk.
type Measured interface {
	// DiskUse returns the bytes of all the environment's own files, and 0 for one that is gone.
	DiskUse(ctx context.Context, id string) (int64, error)
}

// DiskUse returns the bytes that a sandbox's environment takes, and starts nothing. Where the provider
// cannot tell, that is the size of the files in the newest checkpoint.
func (m *Manager) DiskUse(ctx context.Context, cfg *config.Loaded, ref Ref) (int64, error) {
	id, err := m.identify(cfg, ref)
	if err != nil {
		return 0, err
	}
	e, err := m.get(ctx, id)
	if err != nil || e == nil || e.Phase == dormant {
		return 0, err
	}
	provider, _ := m.provider(e.Engine) // The listing tells of an engine that cannot be used.
	if measured, ok := provider.(Measured); ok {
		return measured.DiskUse(ctx, e.Key)
	}
	thread := m.history(id)
	head, err := thread.Store.Head(ctx, thread.ID())
	var top tree.Tree
	if head != nil && e.Bind == "" {
		top, err = tree.Load(ctx, thread.Store, head.Root)
	}
	if errs.ClassOf(err) == errs.Corrupt {
		return 0, nil // A damaged sandbox must still be listed, so that it can be removed.
	}
	size, _ := top.Totals()
	return size, err
}
