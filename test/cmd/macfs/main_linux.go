// Command macfs shows a folder through FUSE as a Mac's file system would: names keep their spelling, but any letter case
// or Unicode form leads to them. It prints a line when it is ready, and unmounts when its input ends.
//
//	macfs [-hfs] FOLDER MOUNTPOINT
package main

import (
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/hanwen/go-fuse/v2/fuse/nodefs" //nolint:staticcheck // Its successor cannot give one file several names.
	"github.com/hanwen/go-fuse/v2/fuse/pathfs" //nolint:staticcheck // The same.
	"golang.org/x/sys/unix"
	"golang.org/x/text/unicode/norm"
)

func main() {
	hfs := flag.Bool("hfs", false, "store new names decomposed, as HFS+ does")
	flag.Parse()
	folder, mountpoint := flag.Arg(0), flag.Arg(1)
	root := pathfs.NewPathNodeFs(&macFS{pathfs.NewLoopbackFileSystem(folder), folder, *hfs}, nil).Root()
	// With no timeouts the kernel caches nothing, so a change under one spelling shows at once under the others.
	server, _, err := nodefs.Mount(mountpoint, root, &fuse.MountOptions{DirectMount: true, DisableXAttrs: true}, &nodefs.Options{})
	if err != nil {
		log.Fatal(err)
	}
	go server.Serve()
	if err := server.WaitMount(); err != nil {
		log.Fatal(err)
	}
	fmt.Println("ready")
	_, _ = io.Copy(io.Discard, os.Stdin)
	if err := unix.Unmount(mountpoint, unix.MNT_DETACH); err != nil {
		log.Fatal(err)
	}
}

type macFS struct {
	pathfs.FileSystem
	folder string
	hfs    bool
}

// find returns the path in the folder that a path leads to, or would be made at.
func (m *macFS) find(path string) (found string) {
	for name := range strings.SplitSeq(path, "/") {
		if m.hfs {
			name = norm.NFD.String(name)
		}
		if _, err := os.Lstat(filepath.Join(m.folder, found, name)); err != nil {
			entries, _ := os.ReadDir(filepath.Join(m.folder, found))
			for _, entry := range entries {
				if strings.EqualFold(norm.NFD.String(entry.Name()), norm.NFD.String(name)) {
					name = entry.Name()
				}
			}
		}
		found = filepath.Join(found, name)
	}
	return found
}

func (m *macFS) GetAttr(path string, c *fuse.Context) (*fuse.Attr, fuse.Status) {
	return m.FileSystem.GetAttr(m.find(path), c)
}

func (m *macFS) OpenDir(path string, c *fuse.Context) ([]fuse.DirEntry, fuse.Status) {
	return m.FileSystem.OpenDir(m.find(path), c)
}

func (m *macFS) Open(path string, flags uint32, c *fuse.Context) (nodefs.File, fuse.Status) {
	return m.FileSystem.Open(m.find(path), flags, c)
}

func (m *macFS) Create(path string, flags, mode uint32, c *fuse.Context) (nodefs.File, fuse.Status) {
	return m.FileSystem.Create(m.find(path), flags, mode, c)
}

func (m *macFS) Chmod(path string, mode uint32, c *fuse.Context) fuse.Status {
	return m.FileSystem.Chmod(m.find(path), mode, c)
}

func (m *macFS) Utimens(path string, atime, mtime *time.Time, c *fuse.Context) fuse.Status {
	return m.FileSystem.Utimens(m.find(path), atime, mtime, c)
}

func (m *macFS) Truncate(path string, size uint64, c *fuse.Context) fuse.Status {
	return m.FileSystem.Truncate(m.find(path), size, c)
}

func (m *macFS) Access(path string, mode uint32, c *fuse.Context) fuse.Status {
	return m.FileSystem.Access(m.find(path), mode, c)
}

func (m *macFS) Readlink(path string, c *fuse.Context) (string, fuse.Status) {
	return m.FileSystem.Readlink(m.find(path), c)
}

func (m *macFS) Symlink(target, path string, c *fuse.Context) fuse.Status {
	return m.FileSystem.Symlink(target, m.find(path), c)
}

func (m *macFS) Mkdir(path string, mode uint32, c *fuse.Context) fuse.Status {
	return m.FileSystem.Mkdir(m.find(path), mode, c)
}

func (m *macFS) Unlink(path string, c *fuse.Context) fuse.Status {
	return m.FileSystem.Unlink(m.find(path), c)
}

func (m *macFS) Rmdir(path string, c *fuse.Context) fuse.Status {
	return m.FileSystem.Rmdir(m.find(path), c)
}

func (m *macFS) Rename(from, to string, c *fuse.Context) fuse.Status {
	return m.FileSystem.Rename(m.find(from), m.find(to), c)
}
