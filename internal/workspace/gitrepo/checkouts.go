package gitrepo

import (
	"context"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
)

// Checkouts lists the folders below the top of a view that have a .git, an outer one before those within it.
func (v *Viewer) Checkouts(ctx context.Context, batch merge.Batch, state tree.Hash) (dirs []string, _ error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.gits == nil {
		v.gits, v.clean = map[tree.Hash][]string{}, map[tree.Hash]struct{}{}
	}
	w := &view{Viewer: v, writer: newWriter(ctx, batch)}
	for _, path := range w.find(folder(state), 0) {
		if dir, _ := tree.Split(path); dir != "" {
			dirs = append(dirs, dir)
		}
	}
	if w.err != nil {
		v.gits = nil // What was learnt after the failure rests on empty answers.
	}
	return dirs, w.err
}
