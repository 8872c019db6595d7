package store

import (
	"context"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
)

// A walker visits each object that its roots reach, once over all its walks. It keeps its own stack,
// so no depth of folders can exhaust the goroutine's.
type walker struct {
	load  func(context.Context, tree.Hash) (tree.Tree, error)
	visit func(objectID) error // may be nil
	seen  map[objectID]struct{}
}

func newWalker(load func(context.Context, tree.Hash) (tree.Tree, error), visit func(objectID) error) *walker {
	return &walker{load: load, visit: visit, seen: map[objectID]struct{}{}}
}

func (w *walker) reached(id objectID) bool {
	_, ok := w.seen[id]
	return ok
}

func (w *walker) walk(ctx context.Context, roots ...objectID) error {
	for stack := append([]objectID(nil), roots...); len(stack) > 0; {
		id := stack[len(stack)-1]
		stack = stack[:len(stack)-1]
		if w.reached(id) {
			continue
		}
		w.seen[id] = struct{}{}
		if w.visit != nil {
			if err := w.visit(id); err != nil {
				return err
			}
		}
		if !id.isTree() {
			continue
		}
		t, err := w.load(ctx, id.hash())
		if err != nil {
			return err
		}
		for i := range t {
			if child, ok := entryObject(&t[i]); ok && !w.reached(child) {
				stack = append(stack, child)
			}
		}
	}
	return ctx.Err()
}

// entryObject returns the stored object that an entry refers to, if any.
func entryObject(e *tree.Entry) (objectID, bool) {
	if e.Kind == tree.File {
		return blobID(e.Hash), true
	}
	return treeID(e.Hash), e.Kind == tree.Dir && e.Hash != tree.Empty
}

// treeObjects returns the stored objects that hashes of trees stand for.
func treeObjects(hashes ...tree.Hash) (ids []objectID) {
	for _, hash := range hashes {
		if hash != tree.Empty {
			ids = append(ids, treeID(hash))
		}
	}
	return ids
}

// rootsOf returns the objects that a valid checkpoint refers to directly.
func rootsOf(c *checkpoint.Checkpoint) []objectID {
	ids := treeObjects(c.Root)
	if c.Base != (tree.Hash{}) && c.Base != c.Root {
		ids = append(ids, treeObjects(c.Base)...)
	}
	for _, a := range c.Artifacts {
		if hash, err := a.Hash(); err == nil {
			ids = append(ids, blobID(hash))
		}
	}
	return ids
}
