package gitrepo

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/treeedit"
)

// maxStored bounds a file of git's that is read whole, such as packed-refs or a reflog.
const maxStored = 64 << 20

// A reader reads the git folders of stored states. Like the reader that it extends, it keeps its first error.
type reader struct {
	*treeedit.Reader

	stashes     map[tree.Hash]string // the newest stash of each git folder
	indexes     map[tree.Hash]index
	skipApplied bool // movedRefs passes over the branches that an apply set
}

func newReader(ctx context.Context, objects tree.Objects) *reader {
	return &reader{Reader: &treeedit.Reader{Ctx: ctx, Objects: objects}}
}

// text returns a file's content, or "" for anything else.
func (r *reader) text(file tree.Entry) string {
	if file.Kind == tree.File && file.Size > maxStored {
		r.Fail(errs.LimitExceeded.Errorf("git's file %q is larger than %d MiB", file.Name, maxStored>>20))
	}
	return string(r.Content(file, maxStored+1))
}

// export writes a stored file to a path on the host.
func (r *reader) export(path string, file tree.Entry) {
	if r.Err != nil {
		return
	}
	content, err := r.Objects.OpenBlob(r.Ctx, file.Hash)
	r.Fail(err)
	if err != nil {
		return
	}
	defer content.Close()
	r.Fail(os.MkdirAll(filepath.Dir(path), 0o700))
	to, err := os.Create(path)
	r.Fail(err)
	if err != nil {
		return
	}
	_, err = io.Copy(to, content)
	// Git distrusts the entries of an index that are as new as the file.
	r.Fail(errors.Join(err, to.Close(), os.Chtimes(path, time.Time{}, time.Unix(0, file.MTime))))
}

// isGitDir tells a repository's folder from one that merely leads to some, as in .git/modules.
func (r *reader) isGitDir(dir tree.Entry) bool { return r.At(dir, "HEAD").IsLeaf() }

// A writer is a reader that also makes new states.
type writer struct {
	*treeedit.Reader // the one that both of the others use
	reader
	*treeedit.Writer
}

func newWriter(ctx context.Context, batch merge.Batch) *writer {
	w := treeedit.NewWriter(ctx, batch)
	return &writer{w.Reader, reader{Reader: w.Reader}, w}
}

// withObjects returns a folder of git's objects with those of another added. Object files are named for their content,
// so they cannot conflict. Caches that describe just one folder are not copied.
func (w *writer) withObjects(store, other tree.Entry) tree.Entry {
	d := w.Edit(store)
	w.Diff(store, other, func(delta tree.Delta) bool {
		e := delta.New
		if delta.Path == "info" || strings.HasPrefix(e.Name, "multi-pack-index") || strings.HasPrefix(e.Name, "tmp") {
			return false
		}
		if e.Kind == tree.File && !delta.Old.Exists() {
			d.Set(delta.Path, e)
		}
		return e.Kind == tree.Dir
	})
	return d.Done()
}

func (w *writer) withFolder(state tree.Hash, path string, dir tree.Entry) tree.Hash {
	if path == "" {
		return dir.Hash
	}
	d := w.EditState(state)
	d.Set(path, dir)
	return d.Done().Hash
}
