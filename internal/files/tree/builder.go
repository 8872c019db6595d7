package tree

import (
	"context"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/errs"
)

// A Sink keeps trees. It is given a folder only after all the folders in it.
type Sink interface {
	PutTree(ctx context.Context, t Tree) (Hash, error)
}

// A Store reads back what it is given.
type Store interface {
	Source
	Sink
}

// A Builder derives a new state from an old one, at the cost of the folders that it touches.
type Builder struct {
	store Store
	root  draft
}

// A draft is an entry being edited. Its children are nil until something beneath it changes.
type draft struct {
	entry    Entry
	children map[string]*draft
}

// NewBuilder starts from the state root.
func NewBuilder(store Store, root Hash) *Builder {
	return &Builder{store: store, root: draft{entry: Entry{Kind: Dir, Hash: root}}}
}

// Set puts e at path, replacing all that was there; the zero Entry removes the path. A folder brings
// its whole content. Parents that are missing, or are not folders, become folders with e's time.
func (b *Builder) Set(ctx context.Context, path string, e Entry) error {
	if !ValidPath(path) {
		return errs.InvalidArgument.Errorf("%q is not a valid path", path)
	}
	names := strings.Split(path, "/")
	at := &b.root
	for i, name := range names {
		if err := b.open(ctx, at); err != nil {
			return err
		}
		next := at.children[name]
		switch last := i == len(names)-1; {
		case last && e.Exists():
			e.Name = name
			at.children[name] = &draft{entry: e}
		case last:
			delete(at.children, name)
		case next == nil || next.entry.Kind != Dir:
			if !e.Exists() {
				return nil
			}
			next = &draft{entry: Entry{Name: name, Kind: Dir, Mode: 0o755, MTime: e.MTime, Hash: Empty}}
			at.children[name] = next
		}
		at = next
	}
	return nil
}

func (b *Builder) open(ctx context.Context, d *draft) error {
	if d.children != nil {
		return nil
	}
	t, err := Load(ctx, b.store, d.entry.Hash)
	if err != nil {
		return err
	}
	d.children = make(map[string]*draft, len(t))
	for _, e := range t {
		d.children[e.Name] = &draft{entry: e}
	}
	return nil
}

// Finish stores the folders that changed, and returns the new state. The builder can go on from there.
func (b *Builder) Finish(ctx context.Context) (Hash, error) {
	err := b.close(ctx, &b.root)
	return b.root.entry.Hash, err
}

func (b *Builder) close(ctx context.Context, d *draft) error {
	if d.children == nil {
		return nil
	}
	t := make(Tree, 0, len(d.children))
	for _, name := range slices.Sorted(maps.Keys(d.children)) {
		child := d.children[name]
		if err := b.close(ctx, child); err != nil {
			return err
		}
		t = append(t, child.entry)
	}
	hash, err := b.store.PutTree(ctx, t)
	if err != nil {
		return err
	}
	d.entry.Hash, d.children = hash, nil
	d.entry.Size, d.entry.Count = t.Totals()
	return nil
}
