package watch

import (
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// maxDepth bounds the recursion, and the folders that are open at once.
const maxDepth = 512

// A stamp changes whenever a file does, as far as the file system's clock can tell.
type stamp struct {
	size, modified, changed int64
	inode                   uint64
}

// A node is what was last seen at a path.
type node struct {
	stamp    stamp
	children map[string]*node // nil unless it is a folder that is not skipped
	skipped  bool
}

func (n *node) isFile() bool { return n != nil && n.children == nil && !n.skipped }

// A state remembers what is in a folder, and reports as events what has changed when it looks again.
type state struct {
	root         *os.File
	top          *node
	enter, leave func(dir string)
	skip         Skip
	events       map[string]Type
}

func openState(root string, enter, leave func(dir string)) (*state, error) {
	file, err := os.OpenFile(root, os.O_RDONLY|unix.O_DIRECTORY, 0)
	return &state{root: file, top: &node{children: map[string]*node{}}, enter: enter, leave: leave}, err
}

func (s *state) close() error {
	if s.root == nil {
		return nil
	}
	root := s.root
	s.root = nil
	return root.Close()
}

// A visit says how to look at a path.
type visit struct {
	deep    bool // list a folder again even if it is known
	written bool // an event named this very path, so its stamp need not differ
	silent  bool // it was there before, but skipped
}

// refresh looks at one path again.
func (s *state) refresh(path string, how visit) {
	dir, err := openIn(s.root, ".")
	if path == "" {
		if err == nil && how.deep {
			s.list(dir, "", s.top, visit{deep: true})
		}
		dir.Close()
		return
	}
	at, names := s.top, strings.Split(path, "/")
	for _, name := range names[:len(names)-1] {
		above := dir
		at = at.children[name]
		if err == nil {
			dir, err = openIn(above, name)
			above.Close()
		}
		if at == nil || at.children == nil {
			break
		}
	}
	defer dir.Close()
	// If a folder on the way has gone, its own event follows.
	if err == nil && at != nil && at.children != nil {
		s.update(dir, at, path, how)
	}
}

func openIn(dir *os.File, name string) (*os.File, error) {
	fd, err := unix.Openat(int(dir.Fd()), name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

func (s *state) list(dir *os.File, path string, n *node, how visit) {
	s.enter(path)
	names, err := dir.Readdirnames(-1)
	if err != nil {
		return
	}
	present := make(map[string]bool, len(names))
	for _, name := range names {
		present[name] = true
	}
	for name, child := range n.children {
		if !present[name] {
			s.forget(join(path, name), child)
			delete(n.children, name)
		}
	}
	for _, name := range names {
		s.update(dir, n, join(path, name), how)
	}
}

// update compares the entry of dir at path with what is known of it.
func (s *state) update(dir *os.File, above *node, path string, how visit) {
	name := path[strings.LastIndexByte(path, '/')+1:]
	old := above.children[name]
	var stat unix.Stat_t
	err := unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	kind := stat.Mode & unix.S_IFMT
	if err != nil || kind != unix.S_IFDIR && kind != unix.S_IFREG && kind != unix.S_IFLNK {
		s.forget(path, old)
		delete(above.children, name)
		return
	}
	how.silent = how.silent || old != nil && old.skipped
	switch isDir := kind == unix.S_IFDIR; {
	case s.skip(path, isDir) || strings.Count(path, "/") >= maxDepth:
		if old != nil && old.children != nil {
			s.leave(path)
		}
		above.children[name] = &node{skipped: true}
	case isDir:
		above.children[name] = s.updateFolder(dir, name, path, old, how)
	default:
		now := stamp{stat.Size, stat.Mtim.Nano(), stat.Ctim.Nano(), stat.Ino}
		above.children[name] = s.updateFile(path, old, now, how)
	}
}

func (s *state) updateFolder(dir *os.File, name, path string, n *node, how visit) *node {
	if n == nil || n.children == nil {
		s.forget(path, n)
		n = &node{children: map[string]*node{}}
	} else if !how.deep {
		return n
	}
	inside, err := openIn(dir, name)
	if err != nil {
		// If it is unreadable it cannot be watched either, and polling notices when that ends.
		s.enter(path)
		return n
	}
	defer inside.Close()
	s.list(inside, path, n, visit{deep: true, silent: how.silent})
	return n
}

func (s *state) updateFile(path string, n *node, now stamp, how visit) *node {
	if !n.isFile() {
		s.forget(path, n)
		if !how.silent {
			s.emit(Create, path)
		}
		return &node{stamp: now}
	}
	if n.stamp != now || how.written {
		s.emit(Change, path)
	}
	n.stamp = now
	return n
}

// forget reports the files at and beneath path as deleted.
func (s *state) forget(path string, n *node) {
	switch {
	case n.isFile():
		s.emit(Delete, path)
	case n != nil && n.children != nil:
		s.leave(path)
		for name, child := range n.children {
			s.forget(join(path, name), child)
		}
	}
}

// emit merges an event with any that the path already has in this batch.
func (s *state) emit(t Type, path string) {
	if s.events == nil {
		s.events = map[string]Type{}
	}
	switch earlier := s.events[path]; {
	case earlier == Create && t == Delete:
		delete(s.events, path)
	case earlier == Delete && t == Create:
		s.events[path] = Change
	case earlier != Create:
		s.events[path] = t
	}
}

func (s *state) take() []Event {
	var events []Event
	for path, t := range s.events {
		events = append(events, Event{t, path})
	}
	s.events = nil
	return events
}

func join(dir, name string) string {
	if dir == "" {
		return name
	}
	return dir + "/" + name
}
