package sandbox

import (
	"context"
	"errors"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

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
	p, _ := m.provider(e.Engine) // The listing tells of an engine that cannot be used.
	if p != nil {
		if size, err := p.DiskUse(ctx, e.Key); !errors.Is(err, errors.ErrUnsupported) {
			return size, err
		}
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
