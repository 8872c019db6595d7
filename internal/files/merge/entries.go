package merge

import (
	"context"

	"sandbox-mcp/internal/files/tree"
)

// Entries is [Trees] for one file or link, which any side may lack. It reports whether there was no conflict.
func Entries(ctx context.Context, batch Batch, base, source, target tree.Entry, onConflict Resolution) (_ tree.Entry, clean bool, _ error) {
	m := treeMerge{ctx: ctx, batch: batch, options: Options{OnConflict: onConflict}}
	merged, err := m.leaf(versions{base: leafOnly(base), source: leafOnly(source), target: leafOnly(target)})
	return merged.target, len(m.conflicts) == 0, err
}

// Shared returns changed without those of its changes to base that other does not have. A change counts as had
// if other has gone on to change the same lines again.
func Shared(ctx context.Context, batch Batch, base, changed, other tree.Entry) (tree.Entry, error) {
	both, _, err := Entries(ctx, batch, base, changed, other, KeepTarget)
	if err != nil {
		return both, err
	}
	shared, _, err := Entries(ctx, batch, both, other, changed, KeepTarget)
	return shared, err
}
