package gitrepo

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// maxStored bounds a file of git's that is read whole, such as packed-refs or a reflog.
const maxStored = 64 << 20

// A reader reads stored states. It keeps its first error and gives zero values from then on, so that
// the rules about git's files are not buried under checks. Nothing counts until err has been seen.
type reader struct {
	ctx     context.Context
	objects merge.Objects
	err     error

	stashes     map[tree.Hash]string // the newest of each git folder
	indexes     map[tree.Hash]index
	skipApplied bool // a branch that an apply set is nobody's work
}

func (r *reader) fail(err error) {
	if r.err == nil {
		r.err = err
	}
}

func folder(hash tree.Hash) tree.Entry { return tree.Entry{Kind: tree.Dir, Mode: 0o755, Hash: hash} }

func (r *reader) list(dir tree.Entry) tree.Tree {
	r.fail(r.ctx.Err())
	if r.err != nil {
		return nil
	}
	t, err := tree.Load(r.ctx, r.objects, dir.Subtree())
	r.fail(err)
	return t
}

func (r *reader) at(dir tree.Entry, path string) tree.Entry {
	if path == "" {
		return dir
	}
	for name := range strings.SplitSeq(path, "/") {
		dir = r.list(dir).Find(name)
	}
	return dir
}

// text returns a file's content, or "" for anything else.
func (r *reader) text(file tree.Entry) string {
	if file.Kind != tree.File || r.err != nil {
		return ""
	}
	if file.Size > maxStored {
		r.fail(errs.LimitExceeded.Errorf("git's file %q is larger than %d MiB", file.Name, maxStored>>20))
		return ""
	}
	blob, err := r.objects.OpenBlob(r.ctx, file.Hash)
	if err != nil {
		r.fail(err)
		return ""
	}
	defer blob.Close()
	data, err := io.ReadAll(io.LimitReader(blob, maxStored+1))
	r.fail(err)
	return string(data)
}

// export writes a stored file to a path on the host.
func (r *reader) export(path string, file tree.Entry) {
	if r.err != nil {
		return
	}
	content, err := r.objects.OpenBlob(r.ctx, file.Hash)
	r.fail(err)
	if err != nil {
		return
	}
	defer content.Close()
	r.fail(os.MkdirAll(filepath.Dir(path), 0o700))
	to, err := os.Create(path)
	r.fail(err)
	if err != nil {
		return
	}
	_, err = io.Copy(to, content)
	// Git distrusts the entries of an index that are as new as the file.
	r.fail(errors.Join(err, to.Close(), os.Chtimes(path, time.Time{}, time.Unix(0, file.MTime))))
}

// diff visits what differs beneath two entries. Visit says whether to go into a folder.
func (r *reader) diff(from, to tree.Entry, visit func(tree.Delta) bool) {
	r.fail(tree.Diff(r.ctx, r.objects, from.Subtree(), to.Subtree(), func(d tree.Delta) error {
		if enter := visit(d); !enter && r.err == nil {
			return fs.SkipDir
		}
		return r.err
	}))
}

// isGitDir tells a repository's folder from one that merely leads to some, as in .git/modules.
func (r *reader) isGitDir(dir tree.Entry) bool { return r.at(dir, "HEAD").IsLeaf() }

// A writer is a reader that also makes new states.
type writer struct {
	reader
	batch merge.Batch
}

func newWriter(ctx context.Context, batch merge.Batch) *writer {
	return &writer{reader: reader{ctx: ctx, objects: batch}, batch: batch}
}

// rewritten returns a file like the given one, if there is one, with other content.
func (w *writer) rewritten(file tree.Entry, content string) tree.Entry {
	if file.Kind != tree.File {
		file = tree.Entry{Kind: tree.File, Mode: 0o644, MTime: file.MTime}
	}
	hash, err := w.batch.PutBytes(w.ctx, []byte(content))
	w.fail(err)
	file.Hash, file.Size = hash, int64(len(content))
	return file
}

// withContent returns dir, or a new folder in its place, holding the state hash.
func (w *writer) withContent(dir tree.Entry, hash tree.Hash) tree.Entry {
	if dir.Kind != tree.Dir {
		dir = tree.Entry{Name: dir.Name, Kind: tree.Dir, Mode: 0o755, MTime: dir.MTime}
	}
	dir.Hash = hash
	dir.Size, dir.Count = w.list(dir).Totals()
	return dir
}

// A draft is a folder with edits pending.
type draft struct {
	w       *writer
	dir     tree.Entry
	builder *tree.Builder
}

func (w *writer) edit(dir tree.Entry) *draft { return &draft{w: w, dir: dir} }

func (d *draft) set(path string, e tree.Entry) {
	if d.builder == nil {
		d.builder = tree.NewBuilder(d.w.batch, d.dir.Subtree())
	}
	if d.w.err == nil {
		d.w.fail(d.builder.Set(d.w.ctx, path, e))
	}
}

// change is set for a path whose present entry is known, and costs nothing if they are equal.
func (d *draft) change(path string, before, after tree.Entry) {
	if before != after {
		d.set(path, after)
	}
}

// done returns the folder with the edits so far.
func (d *draft) done() tree.Entry {
	if d.builder != nil && d.w.err == nil {
		hash, err := d.builder.Finish(d.w.ctx)
		d.w.fail(err)
		d.dir, d.builder = d.w.withContent(d.dir, hash), nil
	}
	return d.dir
}

// withObjects returns a store of git's objects together with those of another. Files there are named for
// their content. The exceptions are caches that describe one store, and are left behind.
func (w *writer) withObjects(store, other tree.Entry) tree.Entry {
	d := w.edit(store)
	w.diff(store, other, func(delta tree.Delta) bool {
		e := delta.New
		if delta.Path == "info" || strings.HasPrefix(e.Name, "multi-pack-index") || strings.HasPrefix(e.Name, "tmp") {
			return false
		}
		if e.Kind == tree.File && !delta.Old.Exists() {
			d.set(delta.Path, e)
		}
		return e.Kind == tree.Dir
	})
	return d.done()
}
