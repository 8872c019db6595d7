package workspace

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

// errProjectChanged says that a file of the project was needed, and is no longer as the scan saw it.
var errProjectChanged = errs.Conflict.Errorf("the project changed while it was being read; try again")

// A lazyBatch lets an operation read a scan of the project as if it were stored. A file goes into the real batch only
// when it is asked for, or when [storeLazy] is asked for a state that has it. So the user's changing files take no room
// until they are pulled or applied over.
//
// A tree with anything unstored beneath it stays in memory, and HasTree answers only for the real batch. That batch is
// thus always safe to commit.
type lazyBatch struct {
	checkpoint.Batch

	mu    sync.Mutex
	trees map[tree.Hash]tree.Tree
	files map[tree.Hash]scannedFile

	// A walk through the whole project, such as the first search for git folders, is quicker in its scans than in the
	// store. Their listings are gathered once treeReads suggests such a walk.
	treeReads int
	scans     []*folder.Snapshot // not gathered yet
	listings  map[tree.Hash]tree.Tree
}

// gatherAfter is about how many trees can be read from the store in the time that gathering a large scan takes.
const gatherAfter = 200

type scannedFile struct {
	scan *folder.Snapshot
	path string
}

// makeLazy returns batch as a lazyBatch, which it may be already.
func makeLazy(batch checkpoint.Batch) *lazyBatch {
	if lazy, ok := batch.(*lazyBatch); ok {
		return lazy
	}
	return &lazyBatch{Batch: batch, trees: map[tree.Hash]tree.Tree{}, files: map[tree.Hash]scannedFile{}, listings: map[tree.Hash]tree.Tree{}}
}

// storeLazy stores all that some states still lack, and returns the batch to commit them with.
func storeLazy(ctx context.Context, batch checkpoint.Batch, states ...tree.Hash) (checkpoint.Batch, error) {
	lazy, ok := batch.(*lazyBatch)
	if !ok {
		return batch, nil
	}
	for _, state := range states {
		if err := lazy.storeTree(ctx, state); err != nil {
			return nil, err
		}
	}
	return lazy.Batch, nil
}

// add makes a scan readable. Known is a stored state that is likely to be similar.
//
// With gitNow, it reads git's changed refs and indexes at once. Git rewrites those often, and may do so before they are
// needed.
func (b *lazyBatch) add(ctx context.Context, scan *folder.Snapshot, known tree.Hash, gitNow bool) error {
	var addFolder func(path string, hash, known tree.Hash) error
	addEntry := func(path string, e, was tree.Entry) error {
		switch {
		case e.Kind == tree.Link || e.Kind == was.Kind && e.Hash == was.Hash:
			return nil
		case e.Kind == tree.Dir:
			return addFolder(path, e.Hash, was.Subtree())
		}
		b.mu.Lock()
		b.files[e.Hash] = scannedFile{scan, path}
		b.mu.Unlock()
		if gitNow && tree.InGit(path) && !strings.Contains(path, "/objects/") {
			return b.storeFile(ctx, e.Hash)
		}
		return nil
	}
	addFolder = func(path string, hash, known tree.Hash) error {
		if stored, err := b.HasTree(ctx, hash); stored || err != nil {
			return err
		}
		// The known state only saves lookups, so damage to it does not matter.
		before, err := tree.Load(ctx, b.Batch, known)
		if err != nil && errs.ClassOf(err) != errs.Corrupt {
			return err
		}
		return scan.Trees(ctx, []string{path}, func(listing tree.Tree) error {
			b.setTree(hash, listing)
			for _, e := range listing {
				if err := addEntry(tree.Join(path, e.Name), e, before.Find(e.Name)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	b.mu.Lock()
	b.scans = append(b.scans, scan)
	b.mu.Unlock()
	return addFolder("", scan.Root, known)
}

func (b *lazyBatch) setTree(hash tree.Hash, t tree.Tree) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.trees[hash] = t
}

func (b *lazyBatch) findTree(hash tree.Hash) (tree.Tree, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	t, ok := b.trees[hash]
	return t, ok
}

// unstoredFile returns where to read a blob from, if it is a scanned file that the real batch lacks.
func (b *lazyBatch) unstoredFile(ctx context.Context, hash tree.Hash) (_ scannedFile, unstored bool, _ error) {
	b.mu.Lock()
	file, ok := b.files[hash]
	b.mu.Unlock()
	if !ok {
		return file, false, nil
	}
	_, stored, err := b.Batch.HasBlob(ctx, hash)
	return file, !stored && err == nil, err
}

func (b *lazyBatch) storeFile(ctx context.Context, hash tree.Hash) error {
	file, unstored, err := b.unstoredFile(ctx, hash)
	if !unstored {
		return err
	}
	return file.scan.Files(ctx, []string{file.path}, func(_ string, now tree.Entry, content io.Reader) error {
		if !now.Exists() {
			return errProjectChanged
		}
		read, _, err := b.PutBlob(ctx, content)
		if err == nil && read != hash {
			return errProjectChanged
		}
		return err
	})
}

func (b *lazyBatch) storeTree(ctx context.Context, hash tree.Hash) error {
	t, inMemory := b.findTree(hash)
	if !inMemory {
		return nil
	}
	for _, e := range t {
		var err error
		switch e.Kind {
		case tree.Dir:
			err = b.storeTree(ctx, e.Hash)
		case tree.File:
			err = b.storeFile(ctx, e.Hash)
		default:
		}
		if err != nil {
			return err
		}
	}
	if _, err := b.Batch.PutTree(ctx, t); err != nil {
		return err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.trees, hash)
	return nil
}

// isUnstored reports whether an entry refers to something that the real batch lacks.
func (b *lazyBatch) isUnstored(ctx context.Context, e tree.Entry) (bool, error) {
	if e.Kind == tree.File {
		_, unstored, err := b.unstoredFile(ctx, e.Hash)
		return unstored, err
	}
	if _, inMemory := b.findTree(e.Hash); !inMemory || e.Kind != tree.Dir {
		return false, nil
	}
	stored, err := b.HasTree(ctx, e.Hash)
	return !stored, err
}

func (b *lazyBatch) PutTree(ctx context.Context, t tree.Tree) (tree.Hash, error) {
	for _, e := range t {
		if unstored, err := b.isUnstored(ctx, e); err != nil {
			return tree.Hash{}, err
		} else if unstored {
			hash := tree.Sum(t.Encode())
			b.setTree(hash, slices.Clone(t))
			return hash, nil
		}
	}
	return b.Batch.PutTree(ctx, t)
}

func (b *lazyBatch) Tree(ctx context.Context, hash tree.Hash) (tree.Tree, error) {
	if t, ok := b.findTree(hash); ok {
		return t, nil
	}
	if t, ok := b.scannedTree(ctx, hash); ok {
		return t, nil
	}
	return b.Batch.Tree(ctx, hash)
}

func (b *lazyBatch) scannedTree(ctx context.Context, hash tree.Hash) (tree.Tree, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.treeReads++
	if b.treeReads > gatherAfter {
		for _, scan := range b.scans {
			b.gather(ctx, scan, "", scan.Root)
		}
		b.scans = nil
	}
	t, ok := b.listings[hash]
	return t, ok
}

func (b *lazyBatch) gather(ctx context.Context, scan *folder.Snapshot, path string, hash tree.Hash) {
	_ = scan.Trees(ctx, []string{path}, func(listing tree.Tree) error { // It fails only if this function does.
		b.listings[hash] = listing
		for _, e := range listing {
			if e.Kind == tree.Dir {
				b.gather(ctx, scan, tree.Join(path, e.Name), e.Hash)
			}
		}
		return nil
	})
}

func (b *lazyBatch) HasBlob(ctx context.Context, hash tree.Hash) (size int64, ok bool, err error) {
	if err := b.storeFile(ctx, hash); err != nil && !errors.Is(err, errProjectChanged) {
		return 0, false, err
	}
	return b.Batch.HasBlob(ctx, hash)
}

func (b *lazyBatch) OpenBlob(ctx context.Context, hash tree.Hash) (io.ReadCloser, error) {
	if err := b.storeFile(ctx, hash); err != nil {
		return nil, err
	}
	return b.Batch.OpenBlob(ctx, hash)
}

func (b *lazyBatch) CheckBlob(ctx context.Context, hash tree.Hash) error {
	if err := b.storeFile(ctx, hash); err != nil {
		return err
	}
	return b.Batch.CheckBlob(ctx, hash)
}
