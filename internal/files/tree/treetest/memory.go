package treetest

import (
	"context"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// Memory is a [tree.Store] that keeps new trees in memory, on top of another source. It is not safe for
// concurrent writes.
type Memory struct {
	under tree.Source
	trees map[tree.Hash]tree.Tree
}

// NewMemory returns an empty Memory that asks under, if it is not nil, for the trees that it lacks.
func NewMemory(under tree.Source) *Memory {
	return &Memory{under: under, trees: map[tree.Hash]tree.Tree{}}
}

// Tree implements [tree.Source].
func (m *Memory) Tree(ctx context.Context, hash tree.Hash) (tree.Tree, error) {
	if t, ok := m.trees[hash]; ok {
		return t, nil
	}
	if m.under == nil {
		return nil, errs.NotFound.Errorf("no tree %s", hash)
	}
	return m.under.Tree(ctx, hash)
}

// PutTree implements [tree.Sink].
func (m *Memory) PutTree(_ context.Context, t tree.Tree) (tree.Hash, error) {
	hash := tree.Sum(t.Encode())
	m.trees[hash] = t
	return hash, nil
}
