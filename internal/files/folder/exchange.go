package folder

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/fxamacker/cbor/v2"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// Somebody may save a file between a look at it and the next step. So a careful edit never deletes or
// overwrites one: it moves the file out in one step, looks at it then, and gives it back if it is not as expected.

const (
	// opsFile lists an edit's ops in its staging folder, so that a sweep can judge what a dead process moved out.
	opsFile = "ops"
	// asideSuffix marks a file that was moved out where the file system cannot exchange two.
	asideSuffix = ".old"
	// partSuffix marks a file that is still being copied.
	partSuffix = ".part"

	// writerPatience is how long an edit waits, in all, for programs to close the files that it moved out.
	writerPatience = time.Second
	writerPoll     = 2 * time.Millisecond
)

// A spot is a name in an open folder.
type spot struct {
	dir  int
	name string
}

func (s spot) with(suffix string) spot { return spot{s.dir, s.name + suffix} }

func (s spot) renameTo(to spot) error { return unix.Renameat(s.dir, s.name, to.dir, to.name) }

// staged returns where op i has its new file, and later the old one.
func (c *committer) staged(i int) spot { return spot{c.stage, strconv.Itoa(i)} }

// beside stands in for staged where the op's folder lies on another mount.
func (c *committer) beside(i, dir int) spot { return spot{dir, c.staging + "-" + strconv.Itoa(i)} }

// displaces reports whether the op removes or replaces a file or link.
func (op Op) displaces() bool { return op.Old.IsLeaf() && (!op.New.IsLeaf() || op.rewrites()) }

func unsupported(err error) bool {
	return errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.ENOTSUP)
}

// create moves a file to a name that must be free.
func (c *committer) create(from, to spot) error {
	err := c.rename(from, to, renameNoReplace)
	if !unsupported(err) {
		return err
	}
	switch err := unix.Linkat(from.dir, from.name, to.dir, to.name, 0); {
	case err == nil:
		return unix.Unlinkat(from.dir, from.name, 0)
	case errors.Is(err, unix.EEXIST):
		return err
	}
	// With no hard links either, a look is all there is.
	if _, err := statAt(to.dir, to.name); err == nil {
		return unix.EEXIST
	}
	return from.renameTo(to)
}

// exchange swaps two files. If it fails, the one from at may be left beside the other, with asideSuffix.
func (c *committer) exchange(staged, at spot) error {
	err := c.rename(staged, at, renameExchange)
	if !unsupported(err) {
		return err
	}
	aside := staged.with(asideSuffix)
	if err := at.renameTo(aside); err != nil {
		return err
	}
	if err := c.create(staged, at); err != nil {
		return err
	}
	return aside.renameTo(staged)
}

// install puts a staged file in its place.
func (c *committer) install(op Op, staged, at spot) error {
	if !c.Careful {
		return staged.renameTo(at)
	}
	var err error
	if op.Old.IsLeaf() {
		err = c.exchange(staged, at)
		if err := c.review(op, staged); err != nil {
			return err
		}
	} else {
		c.removeSpecial(at.dir, at.name)
		err = c.create(staged, at)
	}
	if gone(err) || errors.Is(err, unix.EEXIST) {
		return changed(op.Path)
	}
	return err
}

// unlink removes a file or link.
func (c *committer) unlink(i int, op Op, at spot) error {
	if !c.Careful {
		return unix.Unlinkat(at.dir, at.name, 0)
	}
	out := c.staged(i)
	err := at.renameTo(out)
	if errors.Is(err, unix.EXDEV) {
		out = c.beside(i, at.dir)
		defer c.dropBeside(out)
		err = at.renameTo(out)
	}
	if err != nil {
		return err
	}
	return c.review(op, out)
}

// dropBeside removes what has been reviewed, or what was never complete.
func (c *committer) dropBeside(s spot) {
	if c.stranded {
		return
	}
	for _, suffix := range []string{"", asideSuffix, partSuffix} {
		_ = unix.Unlinkat(s.dir, s.name+suffix, 0) // Mostly there is none.
	}
}

// review looks at what an op has moved out. If that is somebody's save, it gives it back, and fails.
func (c *committer) review(op Op, out spot) (err error) {
	for _, s := range []spot{out, out.with(asideSuffix)} {
		if !c.expendable(s, op) {
			err = errors.Join(err, c.giveBack(op, s))
		}
	}
	return err
}

// reviewAgain catches a write through a descriptor that was just being opened at the first review.
func (c *committer) reviewAgain() (err error) {
	for i, op := range c.ops {
		if op.displaces() {
			err = errors.Join(err, c.review(op, c.staged(i)))
		}
	}
	return err
}

// expendable reports whether s is nothing, or the op's old or new file.
func (c *committer) expendable(s spot, op Op) bool {
	st, err := statAt(s.dir, s.name)
	if err != nil {
		return gone(err)
	}
	found := entryOf(s.name, &st)
	switch found.Kind {
	case tree.Link:
		found.Target, err = readLink(s.dir, s.name)
	case tree.File:
		found.Hash, err = c.hashOnceClosed(s)
	default:
		return false
	}
	if errors.Is(err, unix.EACCES) { // The new file may have a mode that forbids reading it.
		return op.New.Kind == tree.File && found.Mode == op.New.Mode && found.Size == op.New.Size
	}
	op.New.Mode = found.Mode // Some file systems keep none.
	return err == nil && (found.Same(op.Old) || found.Same(op.New))
}

func (c *committer) hashOnceClosed(s spot) (tree.Hash, error) {
	fd, st, err := c.access.file(s.dir, s.name)
	if err != nil {
		return tree.Hash{}, err
	}
	defer unix.Close(fd)
	for ; c.waited < writerPatience && hasWriter(fd); c.waited += writerPoll {
		time.Sleep(writerPoll)
	}
	if err := unix.Fstat(fd, &st); err != nil {
		return tree.Hash{}, err
	}
	hash, _, err := digest(context.Background(), newSource(fd, &st), st.Size, nil)
	return hash, err
}

// giveBack returns a saved file to its path, and gives the conflict. If a second save has taken the
// path meanwhile, that one stays, and the first is kept under another name.
func (c *committer) giveBack(op Op, saved spot) error {
	parent, name := tree.Split(op.Path)
	dir, err := c.access.dir(parent)
	if err != nil {
		return c.keepAs(op, saved, c.access.root, "")
	}
	defer unix.Close(dir)
	defer unix.Fsync(dir) //nolint:errcheck // The conflict is what to report.
	at := spot{dir, name}
	if c.create(saved, at) == nil {
		return changed(op.Path)
	}
	if c.expendable(at, op) && c.exchange(saved, at) == nil {
		if c.expendable(saved, op) {
			return changed(op.Path)
		}
		_ = c.exchange(saved, at) // Either way, one of the saves is at the path.
	}
	err = c.keepAs(op, saved, dir, parent)
	if aside := saved.with(asideSuffix); !c.expendable(aside, op) {
		err = errors.Join(err, c.keepAs(op, aside, dir, parent))
	}
	return err
}

// keepAs gives a saved file a name of its own in the folder dir, whose path is parent.
func (c *committer) keepAs(op Op, saved spot, dir int, parent string) error {
	const maxName = 200 // leaves room for the ending
	_, name := tree.Split(op.Path)
	name = strings.ToValidUTF8(name[:min(len(name), maxName)], "") + ".saved-" + strings.ToLower(rand.Text()[:6])
	if err := c.create(saved, spot{dir, name}); err != nil {
		c.stranded = true
		return errs.Unavailable.Errorf("%q was saved while it was being replaced, and that version could not be put back (%v); move it back from %s",
			op.Path, err.Error(), c.staging)
	}
	return errs.Conflict.Errorf("%q was saved while it was being replaced, and its place is taken, so that version is kept as %q; "+
		"look at it, and try again", op.Path, tree.Join(parent, name))
}

// writeOps runs before anything is moved out.
func (c *committer) writeOps() error {
	if err := c.openStage(); err != nil {
		return err
	}
	var encoded bytes.Buffer
	encoder := cbor.NewEncoder(&encoded)
	for _, op := range c.ops {
		if err := encoder.Encode(op); err != nil {
			return err
		}
	}
	_, err := writeFile(c.stage, opsFile, tree.Entry{Mode: 0o600, MTime: c.now}, &encoded, !c.index.own)
	return pathError("make a staging folder in", c.index.path, err)
}

// rescue gives back the saves that an edit moved out before its process died.
func (c *committer) rescue() error {
	fd, st, err := c.access.file(c.stage, opsFile)
	if gone(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer unix.Close(fd)
	anyBytes, err := cbor.DecOptions{UTF8: cbor.UTF8DecodeInvalid}.DecMode()
	if err != nil {
		return err
	}
	decoder := anyBytes.NewDecoder(io.LimitReader(descriptor(fd), st.Size))
	var failures error
	for i := 0; ; i++ {
		var op Op
		if decoder.Decode(&op) != nil {
			break // If the list ends early, nothing was moved out yet.
		}
		// Anybody who can write to the folder can have made the list, and git runs what is in a user's .git.
		if !op.displaces() || !tree.ValidPath(op.Path) || !c.index.own && tree.InGit(op.Path) {
			continue
		}
		failures = errors.Join(failures, c.review(op, c.staged(i)))
		if dir, _, err := c.at.parent(op.Path); err == nil {
			failures = errors.Join(failures, c.review(op, c.beside(i, dir)))
			c.dropBeside(c.beside(i, dir))
		}
	}
	if !c.stranded {
		return nil // The rest are conflicts of an edit that is over.
	}
	return failures
}
