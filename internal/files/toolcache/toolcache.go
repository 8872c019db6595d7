// Package toolcache copies the caches of package managers and compilers from a sandbox to its fork.
//
// A copy shares no file with the original. Tools trust their caches, so each is copied whole and as it was at one
// moment, or not at all. The original may be hostile: no link leads a copy out of it.
package toolcache

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// What one fork may copy, which keeps the wait to a few seconds.
const (
	MaxEntries = 100_000
	MaxBytes   = 2 << 30
)

var (
	errTooLarge = errors.New("the cache is too large")
	errChanged  = errors.New("the cache changed while it was copied")
)

// A Cache is one tool's folder.
type Cache struct {
	Name string   // its path in a sandbox
	Root *os.Root // the original
	// Since leaves out the files that last changed before it, in nanoseconds. The fork has those already.
	Since int64

	entries []entry // each folder comes before what it holds
	bytes   int64
}

type entry struct {
	path    string
	info    fs.FileInfo
	changed int64
}

// Choose lists the caches, and returns those that fit the limits together, preferring small ones. Left names the rest.
func Choose(caches []*Cache) (chosen []*Cache, left []string) {
	var listed []*Cache
	for _, c := range caches {
		if err := c.list("."); err != nil {
			left = append(left, c.Name)
		} else if len(c.entries) > 1 {
			listed = append(listed, c)
		}
	}
	slices.SortFunc(listed, func(a, b *Cache) int { return cmp.Compare(len(a.entries), len(b.entries)) })
	entries, bytes := 0, int64(0)
	for _, c := range listed {
		if entries+len(c.entries) > MaxEntries || bytes+c.bytes > MaxBytes {
			left = append(left, c.Name)
			continue
		}
		chosen, entries, bytes = append(chosen, c), entries+len(c.entries), bytes+c.bytes
	}
	return chosen, left
}

// list adds a folder, unless neither it nor anything in it is new.
func (c *Cache) list(name string) error {
	dir, err := c.Root.OpenFile(name, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	info, errStat := dir.Stat() // This comes first, so that any later change to the folder shows.
	children, err := dir.Readdir(MaxEntries + 1)
	_ = dir.Close()
	if errStat != nil || err != nil && !errors.Is(err, io.EOF) {
		return cmp.Or(errStat, err)
	}
	if len(children) > MaxEntries {
		return errTooLarge
	}
	before := len(c.entries)
	c.entries = append(c.entries, entry{name, info, changeTime(info)})
	for _, child := range children {
		e := entry{path.Join(name, child.Name()), child, changeTime(child)}
		switch {
		case child.IsDir():
			if err := c.list(e.path); err != nil {
				return err
			}
		case e.changed >= c.Since && (child.Mode().IsRegular() || child.Mode().Type() == fs.ModeSymlink || isWhiteout(child)):
			c.entries, c.bytes = append(c.entries, e), c.bytes+child.Size()
		}
		if len(c.entries) > MaxEntries || c.bytes > MaxBytes {
			return errTooLarge
		}
	}
	if len(c.entries) == before+1 && changeTime(info) < c.Since {
		c.entries = c.entries[:before]
	}
	return nil
}

// isWhiteout reports whether a file is the mark that an overlay leaves for a deleted one.
func isWhiteout(info fs.FileInfo) bool {
	return info.Mode()&fs.ModeCharDevice != 0 && info.Sys().(*syscall.Stat_t).Rdev == 0
}

// read passes a listed file to use, and fails unless it is still as it was listed after that.
func (e entry) read(in *os.Root, name string, use func(*os.File) error) error {
	file, err := in.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := use(file); err != nil {
		return err
	}
	return e.check(file.Stat())
}

func (e entry) check(now fs.FileInfo, err error) error {
	if err == nil && (!os.SameFile(now, e.info) || changeTime(now) != e.changed || now.Size() != e.info.Size()) {
		return errChanged
	}
	return err
}

// checkFolders fails if a folder has gained or lost an entry since it was listed.
func (c *Cache) checkFolders() error {
	for _, e := range c.entries {
		if !e.info.IsDir() {
			continue
		}
		if err := e.check(c.Root.Lstat(e.path)); err != nil {
			return err
		}
	}
	return nil
}
