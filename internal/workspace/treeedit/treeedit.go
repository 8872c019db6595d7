// Package treeedit reads and edits stored trees in code that makes many small lookups.
//
// A [Reader] or [Writer] keeps its first error and returns zero values from then on, so that the caller's rules are
// not buried under error checks. No result may be acted on until Err has been checked.
package treeedit

import (
	"context"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
)

// Folder returns the entry of a folder that holds a tree.
func Folder(hash tree.Hash) tree.Entry { return tree.Entry{Kind: tree.Dir, Mode: 0o755, Hash: hash} }

// Leaf returns e if it is a file or a link, and otherwise the zero entry.
func Leaf(e tree.Entry) tree.Entry {
	if !e.IsLeaf() {
		return tree.Entry{}
	}
	return e
}

// A Reader reads stored trees.
type Reader struct {
	Ctx     context.Context
	Objects tree.Objects
	Err     error // the first failure
}

// Fail records err, unless it is nil or an earlier failure is recorded.
func (r *Reader) Fail(err error) {
	if r.Err == nil {
		r.Err = err
	}
}

// List returns the entries of a folder, and nothing for any other entry.
func (r *Reader) List(dir tree.Entry) tree.Tree {
	r.Fail(r.Ctx.Err())
	if r.Err != nil {
		return nil
	}
	t, err := tree.Load(r.Ctx, r.Objects, dir.Subtree())
	r.Fail(err)
	return t
}

// At returns the entry at a path below dir, or the zero entry.
func (r *Reader) At(dir tree.Entry, path string) tree.Entry {
	if path == "" {
		return dir
	}
	for name := range strings.SplitSeq(path, "/") {
		dir = r.List(dir).Find(name)
	}
	return dir
}

// Lookup returns the entry at a path in a state, or the zero entry.
func (r *Reader) Lookup(state tree.Hash, path string) tree.Entry { return r.At(Folder(state), path) }

// File returns the file or link at a path in a state, or the zero entry.
func (r *Reader) File(state tree.Hash, path string) tree.Entry { return Leaf(r.Lookup(state, path)) }

// Content returns the first limit bytes of a file, and nothing for any other entry.
func (r *Reader) Content(file tree.Entry, limit int64) []byte {
	if file.Kind != tree.File || r.Err != nil {
		return nil
	}
	blob, err := r.Objects.OpenBlob(r.Ctx, file.Hash)
	if err != nil {
		r.Fail(err)
		return nil
	}
	defer blob.Close()
	data, err := io.ReadAll(io.LimitReader(blob, limit))
	r.Fail(err)
	return data
}

// Diff visits what differs below two entries. It goes into a folder only if visit returns true.
func (r *Reader) Diff(from, to tree.Entry, visit func(tree.Delta) bool) {
	r.Fail(tree.Diff(r.Ctx, r.Objects, from.Subtree(), to.Subtree(), func(d tree.Delta) error {
		if enter := visit(d); !enter && r.Err == nil {
			return fs.SkipDir
		}
		return r.Err
	}))
}

// A Writer is a [Reader] that also stores new files and trees.
type Writer struct {
	*Reader
	Batch merge.Batch
}

// NewWriter returns a writer that stores into batch.
func NewWriter(ctx context.Context, batch merge.Batch) *Writer {
	return &Writer{&Reader{Ctx: ctx, Objects: batch}, batch}
}

// Merge makes in target the changes from one version of a file to another, and reports whether there was no conflict.
func (w *Writer) Merge(from, to, target tree.Entry, onConflict merge.Resolution) (_ tree.Entry, clean bool) {
	merged, clean, err := merge.Entries(w.Ctx, w.Batch, from, to, target, onConflict)
	w.Fail(err)
	return merged, clean
}

// Merged is [Writer.Merge] for a caller that accepts conflicts.
func (w *Writer) Merged(from, to, target tree.Entry, onConflict merge.Resolution) tree.Entry {
	merged, _ := w.Merge(from, to, target, onConflict)
	return merged
}

// Shared is [merge.Shared]: base with the changes that both a and b made to it.
func (w *Writer) Shared(base, a, b tree.Entry) tree.Entry {
	shared, err := merge.Shared(w.Ctx, w.Batch, base, a, b)
	w.Fail(err)
	return shared
}

// PutTree stores a folder's listing.
func (w *Writer) PutTree(listing tree.Tree) tree.Hash {
	if w.Err != nil {
		return tree.Empty
	}
	hash, err := w.Batch.PutTree(w.Ctx, listing)
	w.Fail(err)
	return hash
}

// Rewritten returns file with other content. If it is not a file, a new one takes its place.
func (w *Writer) Rewritten(file tree.Entry, content string) tree.Entry {
	if file.Kind != tree.File {
		file = tree.Entry{Kind: tree.File, Mode: 0o644, MTime: file.MTime}
	}
	hash, err := w.Batch.PutBytes(w.Ctx, []byte(content))
	w.Fail(err)
	file.Hash, file.Size = hash, int64(len(content))
	return file
}

// WithContent returns dir holding another tree. If it is not a folder, a new one takes its place.
func (w *Writer) WithContent(dir tree.Entry, hash tree.Hash) tree.Entry {
	if dir.Kind != tree.Dir {
		dir = tree.Entry{Name: dir.Name, Kind: tree.Dir, Mode: 0o755, MTime: dir.MTime}
	}
	dir.Hash = hash
	dir.Size, dir.Count = w.List(dir).Totals()
	return dir
}

// A Draft is a folder with edits pending.
type Draft struct {
	*Writer
	Dir     tree.Entry // without the pending edits
	builder *tree.Builder
	files   map[string]tree.Entry // from SetFile
}

// Edit starts a draft of a folder.
func (w *Writer) Edit(dir tree.Entry) *Draft { return &Draft{Writer: w, Dir: dir} }

// EditState starts a draft of a whole state.
func (w *Writer) EditState(state tree.Hash) *Draft { return w.Edit(Folder(state)) }

// Set puts an entry at a path in place of whatever is there. The zero entry removes the path.
func (d *Draft) Set(path string, e tree.Entry) {
	if d.builder == nil {
		d.builder = tree.NewBuilder(d.Batch, d.Dir.Subtree())
	}
	if d.Err == nil {
		d.Fail(d.builder.Set(d.Ctx, path, e))
	}
}

// Change is [Draft.Set] for a path whose present entry is known. It costs nothing if the two are equal.
func (d *Draft) Change(path string, before, after tree.Entry) {
	if before != after {
		d.Set(path, after)
	}
}

// SetFile is [Draft.Set] for a file or link that must replace nothing else. It reports false, and changes nothing, if
// the path is a folder or leads through a file. Missing folders get the mode and time that they have in the state like.
func (d *Draft) SetFile(path string, file tree.Entry, like tree.Hash) bool {
	if d.At(d.Dir, path).Kind == tree.Dir {
		return !file.Exists()
	}
	var missing []string
	for dir, _ := tree.Split(path); dir != "" && file.Exists(); dir, _ = tree.Split(dir) {
		if at := d.At(d.Dir, dir); at.IsLeaf() {
			return false
		} else if !at.Exists() {
			missing = append(missing, dir)
		}
	}
	if d.files == nil {
		d.files = map[string]tree.Entry{}
	}
	for _, dir := range missing {
		if model := d.Lookup(like, dir); model.Kind == tree.Dir {
			d.files[dir] = tree.Entry{Kind: tree.Dir, Mode: model.Mode, MTime: model.MTime, Hash: tree.Empty}
		}
	}
	d.files[path] = file
	return true
}

// Done returns the folder with the edits so far. The draft can be edited further.
func (d *Draft) Done() tree.Entry {
	// In sorted order a new folder is set before the files in it.
	for _, path := range slices.Sorted(maps.Keys(d.files)) {
		d.Set(path, d.files[path])
	}
	d.files = nil
	if d.builder != nil && d.Err == nil {
		hash, err := d.builder.Finish(d.Ctx)
		d.Fail(err)
		d.Dir, d.builder = d.WithContent(d.Dir, hash), nil
	}
	return d.Dir
}

// Finish returns the edited tree, and the writer's first error.
func (d *Draft) Finish() (tree.Hash, error) {
	done := d.Done()
	return done.Hash, d.Err
}
