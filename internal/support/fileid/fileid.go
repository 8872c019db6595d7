// Package fileid identifies a file or folder independently of its name. An ID survives a rename, and a new mount of
// the same disk. A copy has another ID.
package fileid

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// An ID is zero for what does not exist.
type ID struct {
	Inode uint64
	// Born is the time of creation, which distinguishes a file from a later one that reuses its inode. It is in
	// nanoseconds since 1970, and 0 if the file system does not record it.
	Born int64
}

// String is part of the state format. It is "" for the zero ID.
func (id ID) String() string {
	if id == (ID{}) {
		return ""
	}
	return fmt.Sprint(id.Inode, id.Born/int64(time.Second), id.Born%int64(time.Second))
}

// A search looks this many levels below each folder above the old place, and at this many folders in all.
const (
	searchDepth   = 3
	searchFolders = 20_000
)

// IsAt reports whether path is the real path of the file, with no link in it.
func (id ID) IsAt(path string) bool {
	resolved, err := filepath.EvalSymlinks(path)
	return err == nil && resolved == path && Of(path) == id
}

// FindFolder returns the real path of a folder that was last seen at last, or "" if it is not near there.
// No system call finds a file by its inode without privileges, so it searches, the nearest places first.
// It passes over hidden folders, such as the trash.
func (id ID) FindFolder(last string) string {
	if resolved, err := filepath.EvalSymlinks(last); err == nil && Of(resolved) == id {
		return resolved
	}
	if id.Born == 0 {
		return "" // Any new folder may have got the inode.
	}
	s := search{id: id, seen: map[string]bool{}}
	for top := filepath.Dir(last); ; top = filepath.Dir(top) {
		if found := s.below(top); found != "" || top == "/" {
			return found
		}
	}
}

type search struct {
	id     ID
	seen   map[string]bool
	device *uint64 // that of the nearest folder that is left; a rename stays on it
}

func (s *search) below(top string) string {
	if resolved, err := filepath.EvalSymlinks(top); err != nil || resolved != top {
		return ""
	}
	level := []string{top}
	for range searchDepth {
		var next []string
		for _, folder := range level {
			if !s.onDevice(folder) {
				continue
			}
			entries, _ := os.ReadDir(folder) // One that cannot be read is passed over.
			for _, entry := range entries {
				path := filepath.Join(folder, entry.Name())
				if !entry.IsDir() || s.seen[path] || strings.HasPrefix(entry.Name(), ".") || entry.Name() == "node_modules" {
					continue
				}
				if len(s.seen) == searchFolders {
					return ""
				}
				if Of(path) == s.id {
					return path
				}
				s.seen[path] = true
				next = append(next, path)
			}
		}
		level = next
	}
	return ""
}

func (s *search) onDevice(folder string) bool {
	var stat syscall.Stat_t
	if syscall.Lstat(folder, &stat) != nil {
		return false
	}
	device := uint64(stat.Dev) //nolint:unconvert // its type differs between systems
	if s.device == nil {
		s.device = &device
	}
	return device == *s.device
}
