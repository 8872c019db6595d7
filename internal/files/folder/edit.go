package folder

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// An Op changes one path. Old is what is believed to be there.
type Op struct {
	Path     string
	Old, New tree.Entry
	Touch    bool // what is written gets the current time, and not that of New
}

// NeedsContent reports whether the op writes a file.
func (op Op) NeedsContent() bool {
	return op.New.Kind == tree.File && (op.Old.Kind != tree.File || op.Old.Hash != op.New.Hash)
}

// rewrites reports whether the op puts a new file or link in place.
func (op Op) rewrites() bool {
	return op.NeedsContent() || op.New.Kind == tree.Link && op.Old.Target != op.New.Target
}

// An Editor collects changes to a folder, and makes them in one short step. Until then their content
// waits in a staging folder, so that a damaged blob, a full disk or a lost sender changes nothing.
//
// In a folder that belongs to the user it syncs what it writes.
type Editor struct {
	// Careful protects files that somebody saves during the edit: a path that is not what its op expects is left
	// as it is, and gives a [ChangedError]. It is set by default for a folder that belongs to the user.
	Careful bool

	index   *Index
	access  *access
	staging string
	stage   int
	ops     []Op

	rename      func(from, to location, flags uint) error
	keepStaging bool // the staging folder has the only copy of a save
}

// Edit starts an edit. Scans wait until the editor is closed.
func (x *Index) Edit(ctx context.Context) (*Editor, error) {
	if err := x.lock(ctx); err != nil {
		return nil, err
	}
	a, _, err := x.open(toWrite)
	if err != nil {
		x.unlock()
		return nil, err
	}
	return &Editor{Careful: !x.isWorkspace, index: x, access: a, stage: -1, rename: renameWith}, nil
}

// Add queues an op, with the content if it needs some. A folder comes before what is in it.
func (e *Editor) Add(op Op, content io.Reader) error {
	if !tree.ValidPath(op.Path) || strings.HasPrefix(op.Path, stagingPrefix) {
		return errs.InvalidArgument.Errorf("%q is not a valid path", op.Path)
	}
	if op.rewrites() {
		if err := e.openStage(); err != nil {
			return err
		}
		var err error
		name := strconv.Itoa(len(e.ops))
		if op.New.Kind == tree.Link {
			err = writeLink(e.stage, name, op.New)
		} else {
			_, err = writeFile(e.stage, name, op.New, content, !e.index.isWorkspace)
		}
		if err != nil {
			return pathError("write", op.Path, err)
		}
	}
	e.ops = append(e.ops, op)
	return nil
}

func (e *Editor) openStage() (err error) {
	if e.stage >= 0 {
		return nil
	}
	e.staging = stagingPrefix + rand.Text()[:8]
	if err = unix.Mkdirat(e.access.root, e.staging, toWrite); err == nil {
		e.stage, err = openAt(e.access.root, e.staging, dirFlags, 0)
	}
	return pathError("make a staging folder in", e.index.path, err)
}

const stagingPrefix = TempPrefix + "edit-"

// Commit makes the changes. If it fails, some may have been made.
func (e *Editor) Commit() error {
	if e.index.isWorkspace {
		e.index.lastEdit = e.takeNotes()
	}
	c := committer{Editor: e, at: cursor{access: e.access}, now: time.Now().UnixNano()}
	defer c.at.release()
	return c.run()
}

// Close drops what is still staged. Call it once.
func (e *Editor) Close() {
	if e.stage >= 0 {
		unix.Close(e.stage)
		if !e.keepStaging {
			_ = os.RemoveAll(filepath.Join(e.index.path, e.staging)) // Sweep takes what is left.
		}
		if !e.index.isWorkspace {
			_ = unix.Fsync(e.access.root) // Or a power cut could bring the staging folder back.
		}
	}
	e.access.close()
	e.index.unlock()
}

// Sweep removes the staging folders of edits whose process died. It first puts back any file in them that somebody
// had saved during the edit. No other process may be editing.
func (x *Index) Sweep(ctx context.Context) error {
	return x.withCursor(ctx, func(at *cursor) error {
		names, err := readNames(at.root, 0)
		for _, name := range names {
			if strings.HasPrefix(name, stagingPrefix) {
				err = errors.Join(err, x.sweep(at.access, name))
			}
		}
		return err
	})
}

func (x *Index) sweep(a *access, staging string) error {
	if stage, err := openAt(a.root, staging, dirFlags, 0); err == nil {
		defer unix.Close(stage)
		c := committer{Editor: &Editor{index: x, access: a, staging: staging, stage: stage, rename: renameWith}, at: cursor{access: a}}
		defer c.at.release()
		if err := c.recoverSaves(); err != nil {
			return err
		}
	}
	err := os.RemoveAll(filepath.Join(x.path, staging))
	_ = unix.Fsync(a.root) // Or a power cut could bring the staging folder back.
	return err
}
