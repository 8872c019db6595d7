package store

import (
	"context"
	"errors"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/support/errs"
)

// A walker visits each object that its roots reach, once over all its walks. It keeps its own stack,
// so no depth of folders can exhaust the goroutine's.
type walker struct {
	load  func(context.Context, tree.Hash) (tree.Tree, error)
	visit func(objectID) error // may be nil
	seen  map[objectID]struct{}

	// These are set if the walker goes on from a large blob to its chunks.
	large      map[objectID]int64 // see [tenantStore.largeBlobs]
	loadChunks func(context.Context, objectID) ([]tree.Hash, error)
}

// newChunkWalker returns a walker that reaches chunks too, once [walker.findLarge] has been called. It reads from bucket.
// The error about a damaged object goes through onDamage, and if that returns nil, the walk goes on.
func (v tenantStore) newChunkWalker(bucket pack.Bucket, onDamage func(error) error) *walker {
	explain := func(id objectID, err error) error {
		if errors.Is(err, errs.Corrupt) {
			return onDamage(explainDamage(id, err))
		}
		return err
	}
	w := newWalker(func(ctx context.Context, hash tree.Hash) (tree.Tree, error) {
		t, err := v.readTree(ctx, bucket, hash)
		return t, explain(treeID(hash), err)
	}, nil)
	w.loadChunks = func(ctx context.Context, id objectID) ([]tree.Hash, error) {
		chunks, err := v.readChunks(ctx, bucket, id)
		return chunks, explain(id, err)
	}
	return w
}

// findLarge learns which blobs may have chunks. Call it after reading the roots to walk. It walks again from each blob
// that was stored afresh since it was reached, because the new copy may have other chunks.
func (w *walker) findLarge(ctx context.Context, v tenantStore) (err error) {
	before := w.large
	if w.large, err = v.largeBlobs(ctx); err != nil {
		return err
	}
	var again []objectID
	for id, packID := range w.large {
		if w.reached(id) && before[id] != packID {
			delete(w.seen, id)
			again = append(again, id)
		}
	}
	return w.walk(ctx, again...)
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
		var err error
		if stack, err = w.appendChildren(ctx, stack, id); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// appendChildren appends the objects that id refers to directly, and that have not been reached.
func (w *walker) appendChildren(ctx context.Context, ids []objectID, id objectID) ([]objectID, error) {
	if id.isTree() {
		t, err := w.load(ctx, id.hash())
		for i := range t {
			if child, ok := entryObject(&t[i]); ok && !w.reached(child) {
				ids = append(ids, child)
			}
		}
		return ids, err
	}
	if _, large := w.large[id]; !large {
		return ids, nil
	}
	chunks, err := w.loadChunks(ctx, id)
	for _, hash := range chunks {
		if !w.reached(blobID(hash)) {
			ids = append(ids, blobID(hash))
		}
	}
	return ids, err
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
