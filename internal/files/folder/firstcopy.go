package folder

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

// A firstCopy is the part of an edit that fills an empty workspace, which nothing else uses yet. Like [Fill], it writes
// each file in its place, and leaves an index that need not read any again.
type firstCopy struct {
	committer
	trail   trail
	folders map[string]*node
}

// FirstCopy has the edit fill an empty workspace. Call it before the first op. After a failure, some files are there.
func (e *Editor) FirstCopy() {
	e.first = &firstCopy{committer{Editor: e}, trail{access: e.access}, map[string]*node{"": {}}}
}

// add reports whether the op is complete. Otherwise it is left to the commit.
func (f *firstCopy) add(op Op, content io.Reader) (complete bool, _ error) {
	dir, name, err := f.trail.parent(op.Path)
	var made slot
	switch {
	case err != nil:
	case op.New.Kind == tree.Dir:
		made.dir, err = &node{}, f.makeFolder(dir, name)
	case op.New.Kind == tree.File:
		// What an image has at that path is replaced in the usual way.
		if made.stamp, err = writeFile(dir, name, op.New, content, false); errors.Is(err, unix.EEXIST) {
			return false, nil
		}
		complete = true
	}
	if err != nil {
		return false, pathError("write", op.Path, err)
	}
	// Caches come last, and without hashes.
	parent, _ := tree.Split(op.Path)
	if n := f.folders[parent]; n != nil && op.New.Hash != (tree.Hash{}) && (len(n.entries) == 0 || n.entries[len(n.entries)-1].Name < name) {
		op.New.Name = name
		n.entries, n.slots = append(n.entries, op.New), append(n.slots, made)
		if made.dir != nil {
			f.folders[op.Path] = made.dir
		}
	}
	return complete, nil
}

// finish follows the commit.
func (f *firstCopy) finish() {
	root := f.folders[""]
	seal(root)
	distrustRecent(root, f.index.now())
	f.index.root, f.index.unsaved = root, true
	f.index.tracking.stop()
}
