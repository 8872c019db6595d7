package folder

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/tree"
)

// cachesFile holds the paths of a workspace's caches, in the guest's state folder.
const cachesFile = "caches"

// isCache reports whether an open folder with these names has a [CacheTag], and is not a Python or conda
// environment. Those are tagged too, but unlike a cache they are not rebuilt automatically.
func isCache(dir int, names []string) bool {
	has := func(name string, kind tree.Kind) bool {
		if _, found := slices.BinarySearch(names, name); !found {
			return false
		}
		st, err := statAt(dir, name)
		return err == nil && kindOf(&st) == kind
	}
	return has(CacheTag, tree.File) && !has("pyvenv.cfg", tree.File) && !has("conda-meta", tree.Dir)
}

// Caches notices when a workspace's caches are deleted, which no checkpoint shows. It remembers them
// from one process to the next, and is safe for parallel use.
type Caches struct {
	root, file string

	mu      sync.Mutex
	noted   *node
	known   []string // sorted
	deleted []string
}

// LoadCaches returns what the state folder knows of the caches in the workspace at root.
func LoadCaches(root, state string) *Caches {
	c := &Caches{root: root, file: filepath.Join(state, cachesFile)}
	if data, err := os.ReadFile(c.file); err == nil && len(data) > 0 {
		c.known = strings.Split(string(data), "\x00")
	}
	return c
}

// Add records caches that were copied in.
func (c *Caches) Add(paths []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.keep(slices.Concat(c.known, paths))
}

// Note compares the caches of a scan with those that were there before.
func (c *Caches) Note(s *Snapshot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.noted == s.root {
		return
	}
	c.noted = s.root
	var present []string
	for _, h := range s.Hidden() {
		if h.Why != Unreadable {
			present = append(present, h.Path)
		}
	}
	before := c.known
	c.keep(present)
	for _, path := range before {
		// One that merely stopped being a cache is still there.
		if _, still := slices.BinarySearch(c.known, path); !still && emptied(filepath.Join(c.root, path)) {
			c.deleted = append(c.deleted, path)
		}
	}
}

func (c *Caches) keep(paths []string) {
	slices.Sort(paths)
	paths = slices.Compact(paths)
	if !slices.Equal(paths, c.known) {
		c.known = paths
		_ = os.WriteFile(c.file, []byte(strings.Join(paths, "\x00")), 0o600) // Only a notice depends on it.
	}
}

// emptied reports whether there is nothing at path, or an empty folder.
func emptied(path string) bool {
	fd, err := openAt(unix.AT_FDCWD, path, dirFlags, 0)
	if err != nil {
		_, err = statAt(unix.AT_FDCWD, path)
		return gone(err)
	}
	defer unix.Close(fd)
	names, err := readNames(fd, 1)
	return err == nil && len(names) == 0
}

// TakeDeleted returns the caches that were deleted since it was last called.
func (c *Caches) TakeDeleted() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	deleted := c.deleted
	c.deleted = nil
	return deleted
}
