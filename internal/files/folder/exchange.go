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

// Somebody may save a file just after an edit has checked it. So a careful edit never deletes or overwrites a file
// directly. It moves the file to the staging folder in one atomic step, checks it there, and puts it back if it is
// not the expected one.

const (
	// opsFile lists an edit's ops in its staging folder, so that a sweep can check the files that a dead process
	// moved there.
	opsFile = "ops"
	// asideSuffix marks a file that was moved out where the file system cannot exchange two.
	asideSuffix = ".old"
	// partSuffix marks a file that is still being copied.
	partSuffix = ".part"

	// writerTimeout is how long an edit waits, in all, for programs to close the files that it moved out.
	writerTimeout = time.Second
	writerPoll    = 2 * time.Millisecond
)

// A location is a name in an open folder.
type location struct {
	dir  int
	name string
}

func (s location) with(suffix string) location { return location{s.dir, s.name + suffix} }

func (s location) renameTo(to location) error { return unix.Renameat(s.dir, s.name, to.dir, to.name) }

// staged returns where op i has its new file, and later the old one.
func (c *committer) staged(i int) location { return location{c.stage, strconv.Itoa(i)} }

// stagedBeside is used in place of staged if the op's folder is on another mount than the staging folder.
func (c *committer) stagedBeside(i, dir int) location {
	return location{dir, c.staging + "-" + strconv.Itoa(i)}
}

// displaces reports whether the op removes or replaces a file or link.
func (op Op) displaces() bool { return op.Old.IsLeaf() && (!op.New.IsLeaf() || op.rewrites()) }

func unsupported(err error) bool {
	return errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.ENOTSUP)
}

// create moves a file to a name that must be free.
func (c *committer) create(from, to location) error {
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
	// Without hard links, the best that can be done is to check first and then rename.
	if _, err := statAt(to.dir, to.name); err == nil {
		return unix.EEXIST
	}
	return from.renameTo(to)
}

// exchange swaps two files. If it fails, the one from at may be left beside the other, with asideSuffix.
func (c *committer) exchange(staged, at location) error {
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
func (c *committer) install(op Op, staged, at location) error {
	if !c.Careful {
		return staged.renameTo(at)
	}
	var err error
	if op.Old.IsLeaf() {
		err = c.exchange(staged, at)
		if err := c.checkDisplaced(op, staged); err != nil {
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
func (c *committer) unlink(i int, op Op, at location) error {
	if !c.Careful {
		return unix.Unlinkat(at.dir, at.name, 0)
	}
	out := c.staged(i)
	err := at.renameTo(out)
	if errors.Is(err, unix.EXDEV) {
		out = c.stagedBeside(i, at.dir)
		defer c.removeStagedBeside(out)
		err = at.renameTo(out)
	}
	if err != nil {
		return err
	}
	return c.checkDisplaced(op, out)
}

// removeStagedBeside removes the files at a stagedBeside location. They have been checked, or were never complete.
func (c *committer) removeStagedBeside(s location) {
	if c.keepStaging {
		return
	}
	for _, suffix := range []string{"", asideSuffix, partSuffix} {
		_ = unix.Unlinkat(s.dir, s.name+suffix, 0) // Mostly there is none.
	}
}

// checkDisplaced checks the file that an op has moved out. If somebody saved it meanwhile, it puts the file back
// and fails.
func (c *committer) checkDisplaced(op Op, out location) (err error) {
	for _, s := range []location{out, out.with(asideSuffix)} {
		if !c.safeToDelete(s, op) {
			err = errors.Join(err, c.putBack(op, s))
		}
	}
	return err
}

// recheckDisplaced catches a write through a descriptor that was just being opened at the first check.
func (c *committer) recheckDisplaced() (err error) {
	for i, op := range c.ops {
		if op.displaces() {
			err = errors.Join(err, c.checkDisplaced(op, c.staged(i)))
		}
	}
	return err
}

// safeToDelete reports whether s holds nothing, or the op's old or new file.
func (c *committer) safeToDelete(s location, op Op) bool {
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

func (c *committer) hashOnceClosed(s location) (tree.Hash, error) {
	fd, st, err := c.access.file(s.dir, s.name)
	if err != nil {
		return tree.Hash{}, err
	}
	defer unix.Close(fd)
	for ; c.waited < writerTimeout && hasWriter(fd); c.waited += writerPoll {
		time.Sleep(writerPoll)
	}
	if err := unix.Fstat(fd, &st); err != nil {
		return tree.Hash{}, err
	}
	hash, _, err := digest(context.Background(), newSource(fd, &st), st.Size, nil)
	return hash, err
}

// putBack returns a saved file to its path, and returns the conflict. If a second save has taken the path
// meanwhile, that one stays, and the first is kept under another name.
func (c *committer) putBack(op Op, saved location) error {
	parent, name := tree.Split(op.Path)
	dir, err := c.access.dir(parent)
	if err != nil {
		return c.keepAs(op, saved, c.access.root, "")
	}
	defer unix.Close(dir)
	defer unix.Fsync(dir) //nolint:errcheck // The conflict is what to report.
	at := location{dir, name}
	if c.create(saved, at) == nil {
		return changed(op.Path)
	}
	if c.safeToDelete(at, op) && c.exchange(saved, at) == nil {
		if c.safeToDelete(saved, op) {
			return changed(op.Path)
		}
		_ = c.exchange(saved, at) // Either way, one of the saves is at the path.
	}
	err = c.keepAs(op, saved, dir, parent)
	if aside := saved.with(asideSuffix); !c.safeToDelete(aside, op) {
		err = errors.Join(err, c.keepAs(op, aside, dir, parent))
	}
	return err
}

// keepAs gives a saved file a name of its own in the folder dir, whose path is parent.
func (c *committer) keepAs(op Op, saved location, dir int, parent string) error {
	const maxName = 200 // leaves room for the ending
	_, name := tree.Split(op.Path)
	name = strings.ToValidUTF8(name[:min(len(name), maxName)], "") + ".saved-" + strings.ToLower(rand.Text()[:6])
	if err := c.create(saved, location{dir, name}); err != nil {
		c.keepStaging = true
		return errs.Unavailable.Errorf("%q was saved while it was being replaced, and that version could not be put back (%v); move it back from %s",
			op.Path, err.Error(), c.staging)
	}
	return errs.Conflict.Errorf("%q was saved while it was being replaced, and its place is taken, so that version is kept as %q; "+
		"look at it, and try again", op.Path, tree.Join(parent, name))
}

// writeOps writes opsFile. It must run before anything is moved out.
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
	_, err := writeFile(c.stage, opsFile, tree.Entry{Mode: 0o600, MTime: c.now}, &encoded, !c.index.isWorkspace)
	return pathError("make a staging folder in", c.index.path, err)
}

// recoverSaves puts back the saved files that an edit moved out before its process died.
func (c *committer) recoverSaves() error {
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
		if !op.displaces() || !tree.ValidPath(op.Path) || !c.index.isWorkspace && tree.InGit(op.Path) {
			continue
		}
		failures = errors.Join(failures, c.checkDisplaced(op, c.staged(i)))
		if dir, _, err := c.at.parent(op.Path); err == nil {
			failures = errors.Join(failures, c.checkDisplaced(op, c.stagedBeside(i, dir)))
			c.removeStagedBeside(c.stagedBeside(i, dir))
		}
	}
	if !c.keepStaging {
		return nil // The rest are conflicts of an edit that is over.
	}
	return failures
}
