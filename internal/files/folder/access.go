package folder

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

const (
	dirFlags  = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_CLOEXEC
	fileFlags = unix.O_RDONLY | unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC

	toRead  = 0o500
	toWrite = 0o700
)

// An access is an open root folder, for the length of one operation. In a workspace it temporarily grants the
// permissions that the operation lacks. It is safe for parallel use.
type access struct {
	root int
	need uint32 // the owner's permissions to grant on folders until close; 0 grants nothing

	mu      sync.Mutex
	granted []grant
}

type grant struct {
	fd   int
	mode uint32
}

// openAccess follows links in path itself, which the user chose.
func openAccess(path string, need uint32) (*access, error) {
	fd, err := openAt(unix.AT_FDCWD, path, dirFlags&^unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return &access{root: fd, need: need}, nil
}

// close puts back the modes that it changed.
func (a *access) close() {
	for _, g := range slices.Backward(a.granted) {
		_ = unix.Fchmod(g.fd, g.mode) // It worked a moment ago.
		unix.Close(g.fd)
	}
	a.granted = nil
	unix.Close(a.root)
}

// forget keeps close from undoing a mode that an edit gives a folder.
func (a *access) forget(parent int, name string) {
	if len(a.granted) == 0 {
		return
	}
	st, err := statAt(parent, name)
	a.granted = slices.DeleteFunc(a.granted, func(g grant) bool {
		var held unix.Stat_t
		same := err == nil && unix.Fstat(g.fd, &held) == nil && held.Ino == st.Ino && held.Dev == st.Dev
		if same {
			unix.Close(g.fd)
		}
		return same
	})
}

// subdir opens a folder whose mode is known.
func (a *access) subdir(parent int, name string, mode uint32) (int, error) {
	if mode&a.need == a.need || unix.Fchmodat(parent, name, mode|a.need, 0) != nil {
		return openAt(parent, name, dirFlags, 0)
	}
	kept, err := openAt(parent, name, dirFlags, 0)
	if err != nil {
		return -1, err
	}
	a.mu.Lock()
	a.granted = append(a.granted, grant{kept, mode})
	a.mu.Unlock()
	return openAt(kept, ".", dirFlags, 0)
}

// dir opens the folder at path. The caller closes it.
func (a *access) dir(path string) (int, error) {
	fd, err := openAt(a.root, ".", dirFlags, 0)
	if err != nil || path == "" {
		return fd, err
	}
	for name := range strings.SplitSeq(path, "/") {
		next, err := a.child(fd, name)
		unix.Close(fd)
		if err != nil {
			return -1, err
		}
		fd = next
	}
	return fd, nil
}

// file opens a regular file for reading. Anything else gives [fs.ErrNotExist].
func (a *access) file(dir int, name string) (int, unix.Stat_t, error) {
	fd, err := openAt(dir, name, fileFlags, 0)
	if errors.Is(err, unix.EACCES) && a.need != 0 {
		if st, errStat := statAt(dir, name); errStat == nil && kindOf(&st) == tree.File && unix.Fchmodat(dir, name, permissions(&st)|0o400, 0) == nil {
			fd, err = openAt(dir, name, fileFlags, 0)
			_ = unix.Fchmodat(dir, name, permissions(&st), 0)
		}
	}
	var st unix.Stat_t
	if err != nil {
		return -1, st, err
	}
	if err = unix.Fstat(fd, &st); err == nil && kindOf(&st) != tree.File {
		err = unix.ENOENT
	}
	if err != nil {
		unix.Close(fd)
		return -1, st, err
	}
	return fd, st, nil
}

// A cursor keeps the last folder that it opened, since neighbouring paths mostly share one.
type cursor struct {
	*access
	path string
	fd   int
	open bool
}

// parent returns the folder that holds path, valid until the next call, and the name in it.
func (c *cursor) parent(path string) (int, string, error) {
	dir, name := tree.Split(path)
	if c.open && c.path == dir {
		return c.fd, name, nil
	}
	c.release()
	fd, err := c.dir(dir)
	if err != nil {
		return -1, name, err
	}
	c.path, c.fd, c.open = dir, fd, true
	return fd, name, nil
}

func (c *cursor) release() {
	if c.open {
		unix.Close(c.fd)
		c.open = false
	}
}

// child is subdir for a folder whose mode is not known.
func (a *access) child(parent int, name string) (int, error) {
	mode := a.need
	if a.need != 0 {
		if st, err := statAt(parent, name); err == nil && kindOf(&st) == tree.Dir {
			mode = permissions(&st)
		}
	}
	return a.subdir(parent, name, mode)
}

// A trail is a cursor for a walk of a whole tree. It keeps the folders above its own open, and so opens each only once.
type trail struct {
	*access
	paths []string
	fds   []int
}

// parent is [cursor.parent].
func (t *trail) parent(path string) (int, string, error) {
	dir, name := tree.Split(path)
	for n := len(t.paths); n > 0 && !tree.Within(dir, t.paths[n-1]); n-- {
		unix.Close(t.fds[n-1])
		t.paths, t.fds = t.paths[:n-1], t.fds[:n-1]
	}
	at, fd := "", t.root
	if n := len(t.paths); n > 0 {
		at, fd = t.paths[n-1], t.fds[n-1]
	}
	for at != dir {
		step, _, _ := strings.Cut(strings.TrimPrefix(dir[len(at):], "/"), "/")
		next, err := t.child(fd, step)
		if err != nil {
			return -1, name, err
		}
		at, fd = tree.Join(at, step), next
		t.paths, t.fds = append(t.paths, at), append(t.fds, fd)
	}
	return fd, name, nil
}

func (t *trail) release() {
	for _, fd := range t.fds {
		unix.Close(fd)
	}
	t.paths, t.fds = nil, nil
}

// gone reports whether err says that a path is no longer what it was a moment ago.
func gone(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENXIO)
}

func pathError(op, path string, err error) error {
	if err == nil {
		return nil
	}
	return &os.PathError{Op: op, Path: path, Err: err}
}
