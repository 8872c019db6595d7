package workspace

import (
	"context"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
)

// SaveVerified takes the checkpoint that is to be the only copy of the workspace. It reads all of it back, and
// stores afresh any file that is damaged. After an error, the workspace must be kept.
func (w *Workspace) SaveVerified(ctx context.Context, cause Cause) error {
	t, err := w.beginScanned(ctx)
	if err != nil {
		return err
	}
	defer t.end()
	if _, err := t.save(ctx, checkpoint.Automatic, cause); err != nil {
		return err
	}
	if err := t.batch.Commit(ctx); err != nil {
		return err
	}
	if t.checkFiles(ctx, t.head.Root) == nil {
		return nil
	}
	if err := t.secure(ctx, tree.Empty); err != nil {
		return err
	}
	return t.checkFiles(ctx, t.head.Root)
}

func (t *txn) checkFiles(ctx context.Context, root tree.Hash) error {
	return tree.Walk(ctx, t.Store, root, func(_ string, e tree.Entry) error {
		if e.Kind != tree.File {
			return nil
		}
		return t.Store.CheckBlob(ctx, e.Hash)
	})
}
