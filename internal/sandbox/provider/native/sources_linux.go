package native

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/sandbox/provider/onhost"
)

const (
	writableFlags = unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV
	readOnlyFlags = writableFlags | unix.MOUNT_ATTR_RDONLY
)

// source returns a detached mount with what belongs at a target.
func (b *builder) source(m mount) (int, error) {
	switch m.Kind {
	case readOnly:
		if m.Inherited > 0 {
			tree := b.inherited[m.Inherited-1]
			return tree, restrict(tree, readOnlyFlags)
		}
		return restricted(unix.AT_FDCWD, m.Source, readOnlyFlags)
	case device: // Read-only stops chmod, not writes.
		return restricted(unix.AT_FDCWD, m.Source, readOnlyFlags&^unix.MOUNT_ATTR_NODEV)
	case writable:
		if err := os.MkdirAll(m.Source, 0o700); err != nil {
			return -1, err
		}
	case overlay, programs:
		return b.overlay(m)
	case empty:
		fd, err := b.newTmpfs()
		if err != nil {
			return -1, err
		}
		return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	case special:
		return kernelFiles(m.Source)
	}
	return restricted(unix.AT_FDCWD, m.Source, writableFlags)
}

func (b *builder) newTmpfs() (int, error) {
	fd, err := newFileSystem("tmpfs", writableFlags, "mode=755")
	if err == nil {
		b.tmpfsMounts = append(b.tmpfsMounts, fd)
	}
	return fd, err
}

func kernelFiles(fileSystem string) (int, error) {
	switch fileSystem {
	case "devpts":
		return newFileSystem(fileSystem, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NOEXEC, "ptmxmode=666", "mode=620")
	case "proc":
		return newFileSystem(fileSystem, writableFlags|unix.MOUNT_ATTR_NOEXEC)
	case "sysfs":
		return newFileSystem(fileSystem, readOnlyFlags|unix.MOUNT_ATTR_NOEXEC)
	}
	// No process is charged for these files, so killing one would not bring the memory back.
	return newFileSystem(fileSystem, writableFlags, "mode=1777", "size=25%")
}

// overlay mounts a cache with a private upper layer. Without overlayfs it mounts that layer alone, so the cache starts
// empty but persists.
func (b *builder) overlay(m mount) (int, error) {
	upper, work := filepath.Join(m.Layer, "upper"), filepath.Join(m.Layer, "work")
	// A volatile overlay does not sync the whole disk when it is unmounted. It leaves a mark that forbids reusing its
	// work folder, so that is made anew.
	if err := errors.Join(onhost.RemoveTree(work), os.MkdirAll(work, 0o700), os.MkdirAll(upper, 0o755)); err != nil {
		return -1, err
	}
	options := []string{"userxattr", "volatile"}
	// Handles keep commas, colons and long names out of the options.
	for _, layer := range [][2]string{{"lowerdir", m.Source}, {"upperdir", upper}, {"workdir", work}} {
		fd, err := unix.Open(layer[1], unix.O_PATH|unix.O_CLOEXEC, 0)
		if err != nil {
			return -1, err
		}
		defer unix.Close(fd)
		options = append(options, fmt.Sprintf("%s=/proc/self/fd/%d", layer[0], fd))
	}
	tree, err := newFileSystem("overlay", writableFlags, options...)
	if err == nil {
		return tree, nil
	}
	if m.Kind == programs {
		return restricted(unix.AT_FDCWD, m.Source, readOnlyFlags)
	}
	b.notes = append(b.notes, fmt.Sprintf("no overlayfs for %s (%v): that cache starts empty", m.Target, err))
	return restricted(unix.AT_FDCWD, realPath(upper), writableFlags)
}

func newFileSystem(name string, attributes int, options ...string) (int, error) {
	config, err := unix.Fsopen(name, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer unix.Close(config)
	for _, option := range append(options, "source="+name) {
		if key, value, ok := strings.Cut(option, "="); ok {
			err = unix.FsconfigSetString(config, key, value)
		} else {
			err = unix.FsconfigSetFlag(config, key)
		}
		if err != nil {
			return -1, err
		}
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return -1, err
	}
	return unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, attributes)
}

// cloneTree returns a detached copy of a tree with the mounts in it.
func cloneTree(dir int, path string) (int, error) {
	return unix.OpenTree(dir, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE|unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW)
}

func restricted(dir int, path string, attributes uint64) (int, error) {
	tree, err := cloneTree(dir, path)
	if err != nil {
		return -1, err
	}
	if err := restrict(tree, attributes); err != nil {
		return -1, errors.Join(err, unix.Close(tree))
	}
	return tree, nil
}

func restrict(tree int, attributes uint64) error {
	return unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: attributes})
}
