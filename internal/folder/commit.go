package folder

import (
	"context"
	"errors"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/tree"
)

// A ChangedError says that a path was not what an edit expected. It comes with [errs.Conflict].
type ChangedError struct{ Path string }

func (e *ChangedError) Error() string { return strconv.Quote(e.Path) + " changed meanwhile; try again" }

// A committer carries out an editor's ops.
type committer struct {
	*Editor
	at      cursor
	now     int64
	checked map[string]stamp
}

func (c *committer) run() error {
	for _, op := range c.ops {
		if op.Old.IsLeaf() {
			if err := c.check(op.Path, op.Old); err != nil {
				return err
			}
		}
	}
	for _, op := range slices.Backward(c.ops) {
		if op.Old.Exists() && (!op.New.Exists() || op.Old.IsLeaf() != op.New.IsLeaf()) {
			if err := c.remove(op); err != nil {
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
			if err := c.settle(op); err != nil {
				return err
			}
		}
	}
	if c.index.own {
		return nil
	}
	return c.syncFolders()
}

// check makes sure that path holds the file or link want, or nothing.
func (c *committer) check(path string, want tree.Entry) error {
	if !c.Careful {
		return nil
	}
	dir, name, err := c.at.parent(path)
	var st unix.Stat_t
	if err == nil {
		st, err = statAt(dir, name)
	}
	found := entryOf(name, &st)
	switch {
	case !want.Exists() && (gone(err) || err == nil && !found.Exists() && c.index.own), err == nil && c.checked[path] == stampOf(&st):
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
		return errs.Conflict.Errorf("%w", &ChangedError{path})
	}
	return nil
}

func (c *committer) hash(path string, dir int, name string) (tree.Hash, error) {
	fd, st, err := c.access.file(dir, name)
	if err != nil {
		return tree.Hash{}, err
	}
	defer unix.Close(fd)
	if c.checked == nil {
		c.checked = map[string]stamp{}
	}
	c.checked[path] = stampOf(&st).trusted(c.index.now())
	hash, _, err := digest(context.Background(), newSource(fd, &st), st.Size, nil)
	return hash, err
}

func (c *committer) remove(op Op) error {
	if op.Old.IsLeaf() {
		if err := c.check(op.Path, op.Old); err != nil {
			return err
		}
	}
	dir, name, err := c.at.parent(op.Path)
	switch {
	case err != nil:
	case op.Old.IsLeaf():
		err = unix.Unlinkat(dir, name, 0)
	default:
		// What is left in the folder was never in a checkpoint, so the folder stays for it.
		if err = c.removeFolder(dir, name, op.Path); occupied(err) {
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

func occupied(err error) bool {
	return errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST) || errors.Is(err, unix.EBUSY)
}

// removeFolder removes a folder that is empty but, in a workspace, for pipes and sockets.
func (c *committer) removeFolder(parent int, name, path string) error {
	err := unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
	if !occupied(err) || !c.index.own {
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
		if st, err := statAt(fd, left); err == nil && kindOf(&st) == tree.None {
			_ = unix.Unlinkat(fd, left, 0) // The folder then stays.
		}
	}
	return unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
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
		err = c.makeFolder(dir, name)
	case op.rewrites():
		err = c.move(strconv.Itoa(i), dir, name, op)
	default:
		err = adjust(dir, name, op)
	}
	return pathError("write", op.Path, err)
}

func (c *committer) makeFolder(dir int, name string) error {
	if st, err := statAt(dir, name); err == nil {
		if kindOf(&st) == tree.Dir {
			return nil
		}
		if c.index.own && kindOf(&st) == tree.None {
			_ = unix.Unlinkat(dir, name, 0) // Making the folder reports a failure.
		}
	}
	if err := unix.Mkdirat(dir, name, 0o755); err != nil {
		return err
	}
	c.adopt(dir, name, dir, ".")
	return nil
}

func (c *committer) move(staged string, dir int, name string, op Op) error {
	if op.Touch {
		op.New.MTime = c.now
		if err := setTime(c.stage, staged, c.now); err != nil {
			return err
		}
	}
	if op.Old.IsLeaf() {
		c.adopt(c.stage, staged, dir, name)
	} else {
		c.adopt(c.stage, staged, dir, ".")
	}
	err := unix.Renameat(c.stage, staged, dir, name)
	if !errors.Is(err, unix.EXDEV) {
		return err
	}
	// The path lies on another mount, so the file is staged again beside it.
	beside := c.staging + "-" + staged
	if op.New.Kind == tree.Link {
		err = writeLink(dir, beside, op.New)
	} else if fd, st, errOpen := c.access.file(c.stage, staged); errOpen != nil {
		err = errOpen
	} else {
		_, err = writeFile(dir, beside, op.New, newSource(fd, &st), !c.index.own)
		unix.Close(fd)
	}
	if err == nil {
		if err = unix.Renameat(dir, beside, dir, name); err != nil {
			_ = unix.Unlinkat(dir, beside, 0) // The first error is the one to report.
		}
	}
	return err
}

// adopt gives what root writes in a user's folder the owner of a model, so that the user can still edit it.
func (c *committer) adopt(dir int, name string, modelDir int, model string) {
	if c.index.own || os.Geteuid() != 0 {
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

func (c *committer) settle(op Op) error {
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
		path, _ := tree.Split(op.Path)
		if synced[path] || op.Old.Same(op.New) {
			continue
		}
		synced[path] = true
		dir, _, err := c.at.parent(op.Path)
		if err == nil {
			err = unix.Fsync(dir)
		}
		if err != nil && !gone(err) && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EACCES) {
			return pathError("sync", path, err)
		}
	}
	return nil
}
