package folder

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/filename"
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
	// Checked is a cheaper guard for a folder in which nothing is running. Before it changes anything, the edit makes
	// sure that what it replaces is as the last scan saw it, and otherwise gives a [ChangedError].
	Checked bool

	index   *Index
	access  *access
	staging string
	stage   int
	ops     []Op
	first   *firstCopy // set by [Editor.FirstCopy]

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
	if e.first != nil {
		if complete, err := e.first.add(op, content); complete || err != nil {
			return err
		}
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
	c := committer{Editor: e, at: cursor{access: e.access}, now: time.Now().UnixNano(), checked: map[string]stamp{}}
	defer c.at.release()
	err := c.run()
	if err == nil && e.first != nil {
		e.first.finish()
	}
	return err
}

// Close drops what is still staged. Call it once.
func (e *Editor) Close() {
	if e.first != nil {
		e.first.trail.release()
	}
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

// A ChangedError says that a path was not what an edit expected. It comes with [errs.Conflict].
type ChangedError struct{ Path string }

func (e *ChangedError) Error() string { return strconv.Quote(e.Path) + " changed meanwhile; try again" }

func changed(path string) error { return errs.Conflict.Errorf("%w", &ChangedError{path}) }

// A committer carries out an editor's ops.
type committer struct {
	*Editor
	at      cursor
	now     int64
	checked map[string]stamp
	waited  time.Duration // for writers
}

func (c *committer) run() error {
	for _, op := range c.ops {
		if err := c.checkFirst(op); err != nil {
			return err
		}
	}
	if !c.Careful || !slices.ContainsFunc(c.ops, Op.displaces) {
		return c.change()
	}
	if err := c.writeOps(); err != nil {
		return err
	}
	err := c.change()
	return cmp.Or(c.recheckDisplaced(), err)
}

func (c *committer) change() error {
	for i, op := range slices.Backward(c.ops) {
		if op.Old.Exists() && (!op.New.Exists() || op.Old.IsLeaf() != op.New.IsLeaf()) {
			if err := c.remove(i, op); err != nil {
				return err
			}
		}
	}
	c.at.release()
	for i, op := range c.ops {
		if err := c.put(i, op); err != nil {
			return err
		}
	}
	// Folders come last, since their content moves their times and their modes may forbid it.
	for _, op := range slices.Backward(c.ops) {
		if op.New.Kind == tree.Dir {
			if err := c.finishFolder(op); err != nil {
				return err
			}
		}
	}
	if c.index.isWorkspace {
		return nil
	}
	return c.syncFolders()
}

// checkFirst checks what an op replaces, before anything is changed.
func (c *committer) checkFirst(op Op) error {
	switch {
	case c.Careful && op.Old.IsLeaf():
		return c.compare(op.Path, op.Old)
	case c.Careful || !c.Checked || op.Old.Kind == tree.Dir || !op.Old.Exists() && !op.New.IsLeaf():
		return nil
	}
	if c.index.root != nil {
		if n, i := c.index.root.find(op.Path); n != nil && n.entries[i].Same(op.Old) {
			c.checked[op.Path] = n.slots[i].stamp
		}
	}
	return c.compare(op.Path, op.Old)
}

// check is compare, if the edit is careful.
func (c *committer) check(path string, want tree.Entry) error {
	if !c.Careful {
		return nil
	}
	return c.compare(path, want)
}

// compare makes sure that path holds the file or link want, or nothing.
func (c *committer) compare(path string, want tree.Entry) error {
	dir, name, err := c.at.parent(path)
	var st unix.Stat_t
	if err == nil {
		st, err = statAt(dir, name)
	}
	found := entryOf(name, &st)
	switch {
	case !want.Exists() && (gone(err) || err == nil && !found.Exists() && c.index.isWorkspace), err == nil && c.checked[path] == stampOf(&st):
		return nil
	case err == nil && found.Kind == tree.Link:
		found.Target, err = readLink(dir, name)
	case err == nil && found.Kind == tree.File && want.Kind == tree.File:
		found.Hash, err = c.hash(path, dir, name)
	}
	if err != nil && !gone(err) {
		return pathError("read", path, err)
	}
	if err != nil || !want.Exists() || !found.Same(want) {
		return changed(path)
	}
	return nil
}

func (c *committer) hash(path string, dir int, name string) (tree.Hash, error) {
	fd, st, err := c.access.file(dir, name)
	if err != nil {
		return tree.Hash{}, err
	}
	defer unix.Close(fd)
	c.checked[path] = stampOf(&st).trusted(c.index.now())
	hash, _, err := digest(context.Background(), newSource(fd, &st), st.Size, nil)
	return hash, err
}

func (c *committer) remove(i int, op Op) error {
	if op.Old.IsLeaf() {
		if err := c.check(op.Path, op.Old); err != nil {
			return err
		}
	}
	dir, name, err := c.at.parent(op.Path)
	switch {
	case err != nil:
	case op.Old.IsLeaf():
		err = c.unlink(i, op, location{dir, name})
	default:
		// What is left in the folder was never in a checkpoint, so the folder is kept.
		if err = c.removeFolder(dir, name, op.Path); notEmpty(err) {
			if !op.New.Exists() {
				return nil
			}
			return errs.Conflict.Errorf("the folder %q holds excluded or cached files, so it cannot be replaced; move them away first", op.Path)
		}
	}
	if gone(err) {
		return nil
	}
	return pathError("remove", op.Path, err)
}

func notEmpty(err error) bool {
	return errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST) || errors.Is(err, unix.EBUSY)
}

// removeFolder removes an empty folder. In a workspace it also removes one that holds only pipes and sockets.
func (c *committer) removeFolder(parent int, name, path string) error {
	err := unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
	if !notEmpty(err) || !c.index.isWorkspace {
		return err
	}
	fd, err := c.access.dir(path)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	names, err := readNames(fd, 0)
	if err != nil {
		return err
	}
	for _, left := range names {
		c.removeSpecial(fd, left)
	}
	return unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
}

// removeSpecial removes a pipe or socket that is in the way in a workspace.
func (c *committer) removeSpecial(dir int, name string) {
	if st, err := statAt(dir, name); err == nil && c.index.isWorkspace && kindOf(&st) == tree.None {
		_ = unix.Unlinkat(dir, name, 0) // The step that needs the name reports a failure.
	}
}

func (c *committer) put(i int, op Op) error {
	if !op.New.Exists() || op.New.Kind == tree.Dir && op.Old.Kind == tree.Dir {
		return nil
	}
	if op.New.IsLeaf() {
		want := op.Old
		if !want.IsLeaf() {
			want = tree.Entry{}
		}
		if err := c.check(op.Path, want); err != nil {
			return err
		}
	}
	dir, name, err := c.at.parent(op.Path)
	switch {
	case err != nil:
	case op.New.Kind == tree.Dir:
		if err := c.checkSpelling(op.Path); err != nil {
			return err
		}
		err = c.makeFolder(dir, name)
	case op.rewrites():
		err = c.move(i, op, location{dir, name})
	default:
		err = adjust(dir, name, op)
	}
	return pathError("write", op.Path, err)
}

// checkSpelling keeps a careful edit from taking a folder of another name for its new one, on a file system that ignores
// letter case. A new file needs no such check, since it never replaces anything.
func (c *committer) checkSpelling(path string) error {
	if !c.Careful {
		return nil
	}
	dir, name := tree.Split(path)
	if stored := filename.Stored(filepath.Join(c.index.path, dir), name); !filename.SameButForm(stored, name) {
		return errs.Conflict.Errorf("the folder %q cannot be made beside %q, which differs only in letter case, and is new or holds excluded files; "+
			"rename one of them", path, tree.Join(dir, stored))
	}
	return nil
}

func (c *committer) makeFolder(dir int, name string) error {
	if st, err := statAt(dir, name); err == nil && kindOf(&st) == tree.Dir {
		return nil
	}
	c.removeSpecial(dir, name)
	if err := unix.Mkdirat(dir, name, 0o755); err != nil {
		return err
	}
	c.copyOwner(dir, name, dir, ".")
	return nil
}

func (c *committer) move(i int, op Op, at location) error {
	staged := c.staged(i)
	if op.Touch {
		op.New.MTime = c.now
		if err := setTime(staged.dir, staged.name, c.now); err != nil {
			return err
		}
	}
	model := "."
	if op.Old.IsLeaf() {
		model = at.name
	}
	c.copyOwner(staged.dir, staged.name, at.dir, model)
	err := c.install(op, staged, at)
	if !errors.Is(err, unix.EXDEV) {
		return err
	}
	// The path lies on another mount, so the file is staged again beside it.
	stagedBeside := c.stagedBeside(i, at.dir)
	defer c.removeStagedBeside(stagedBeside)
	part := stagedBeside.with(partSuffix)
	if op.New.Kind == tree.Link {
		err = writeLink(part.dir, part.name, op.New)
	} else if fd, st, errOpen := c.access.file(staged.dir, staged.name); errOpen != nil {
		err = errOpen
	} else {
		_, err = writeFile(part.dir, part.name, op.New, newSource(fd, &st), !c.index.isWorkspace)
		unix.Close(fd)
	}
	if err == nil {
		err = part.renameTo(stagedBeside)
	}
	if err != nil {
		return err
	}
	c.copyOwner(stagedBeside.dir, stagedBeside.name, at.dir, model)
	return c.install(op, stagedBeside, at)
}

// copyOwner gives a new file the owner of the file or folder named model. It acts only when root writes in a user's
// folder, so that the user can still edit the file.
func (c *committer) copyOwner(dir int, name string, modelDir int, model string) {
	if c.index.isWorkspace || os.Geteuid() != 0 {
		return
	}
	if st, err := statAt(modelDir, model); err == nil && st.Uid != 0 {
		_ = unix.Fchownat(dir, name, int(st.Uid), int(st.Gid), unix.AT_SYMLINK_NOFOLLOW) // Some file systems have no owners.
	}
}

// adjust sets the mode and time of an entry whose content stays.
func adjust(dir int, name string, op Op) error {
	st, err := statAt(dir, name)
	if gone(err) || err == nil && kindOf(&st) != op.New.Kind {
		return nil
	}
	if err == nil && !op.Touch && st.Mtim.Nano() != op.New.MTime {
		err = setTime(dir, name, op.New.MTime)
	}
	if err == nil && op.New.Kind != tree.Link && (op.Old.Kind != op.New.Kind || op.Old.Mode != op.New.Mode) {
		err = unix.Fchmodat(dir, name, op.New.Mode, 0)
	}
	return err
}

// finishFolder gives a folder its mode and time.
func (c *committer) finishFolder(op Op) error {
	dir, name, err := c.at.parent(op.Path)
	if err == nil {
		if op.Old.Kind != tree.Dir || op.Old.Mode != op.New.Mode {
			c.access.forget(dir, name)
		}
		err = adjust(dir, name, op)
	}
	if gone(err) {
		return nil
	}
	return pathError("set the mode of", op.Path, err)
}

func (c *committer) syncFolders() error {
	synced := map[string]bool{}
	for _, op := range c.ops {
		if op.Old.Kind == op.New.Kind && op.Old.Mode != op.New.Mode && !op.rewrites() {
			if err := c.syncMode(op.Path); err != nil {
				return err
			}
		}
		path, _ := tree.Split(op.Path)
		if synced[path] || op.Old.Same(op.New) {
			continue
		}
		synced[path] = true
		dir, _, err := c.at.parent(op.Path)
		if err == nil {
			err = unix.Fsync(dir)
		}
		if err := syncError(path, err); err != nil {
			return err
		}
	}
	return nil
}

// syncMode syncs a file or folder whose mode alone changed, which a sync of its parent does not cover.
func (c *committer) syncMode(path string) error {
	dir, name, err := c.at.parent(path)
	if err != nil {
		return syncError(path, err)
	}
	fd, err := openAt(dir, name, fileFlags, 0)
	if err != nil {
		return syncError(path, err)
	}
	defer unix.Close(fd)
	return syncError(path, unix.Fsync(fd))
}

// syncError passes over what is gone, or cannot be synced.
func syncError(path string, err error) error {
	if gone(err) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EACCES) {
		return nil
	}
	return pathError("sync", path, err)
}
