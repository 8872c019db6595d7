package workspace

import (
	"context"
	"errors"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/budget"
)

const (
	// A step is heavy if it handles more than this many entries, or bytes of content.
	manyEntries = 2000
	manyBytes   = 4 << 20

	// A heavy step takes this much of a server's memory budget for its buffers, and this much for each entry.
	bufferMemory = 32 << 20
	entryMemory  = 512

	// storedEntry is about what an entry of a folder takes in the store.
	storedEntry = 64
)

// workMemory is what one step holds of a server's memory budget. Most steps turn out to be light, and take none.
type workMemory struct{ giveBack func() }

// take waits for enough memory for that many entries. Later calls do nothing.
func (m *workMemory) take(ctx context.Context, entries int64) (err error) {
	if m.giveBack == nil {
		m.giveBack, err = budget.Take(ctx, budget.Work, bufferMemory+entryMemory*min(max(entries, 0), 1<<30))
	}
	return err
}

func (m *workMemory) release() {
	if m.giveBack != nil {
		m.giveBack()
	}
}

// counting returns an add that takes memory for all the entries of two states, once they have many differences.
func (m *workMemory) counting(ctx context.Context, objects tree.Source, from, to tree.Hash, add func(tree.Delta) error) func(tree.Delta) error {
	seen := 0
	return func(delta tree.Delta) error {
		seen++
		if seen != manyEntries {
			return add(delta)
		}
		before, errBefore := tree.Load(ctx, objects, from)
		after, errAfter := tree.Load(ctx, objects, to)
		_, deleted := before.Totals()
		_, added := after.Totals()
		if err := errors.Join(errBefore, errAfter, m.take(ctx, deleted+added)); err != nil {
			return err
		}
		return add(delta)
	}
}
