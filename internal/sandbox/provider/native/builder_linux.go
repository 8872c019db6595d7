package native

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// A builder makes a sandbox's file tree, inside its new mount namespace.
//
// It reaches every target through a handle and follows no link on the way, because the home, /tmp and
// the workspace hold whatever an earlier run's commands left there.
type builder struct {
	root        int
	inherited   []int
	tmpfsMounts []int // folders in memory that hold mount points, and become read-only at the end
	notes       []string
}

// build carries out the mounts and moves the process into the result.
func build(mounts []mount, inherited []int) (notes []string, err error) {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return nil, fmt.Errorf("make the mounts private: %w", err)
	}
	b := &builder{inherited: inherited}
	// A path that starts at the root does not cross a mount on the root itself, so the host's tree stays in reach.
	if b.root, err = b.newTmpfs(); err == nil {
		err = unix.MoveMount(b.root, "", unix.AT_FDCWD, "/", unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	if err != nil {
		return nil, fmt.Errorf("mount a new root: %w", err)
	}
	for _, m := range mounts {
		if err := b.apply(m); err != nil && !m.Optional {
			return nil, fmt.Errorf("mount %s: %w", m.Target, err)
		} else if err != nil {
			b.notes = append(b.notes, fmt.Sprintf("%s is not shown: %v", m.Target, err))
		}
	}
	if err := b.enter(); err != nil {
		return nil, fmt.Errorf("enter the new root: %w", err)
	}
	return b.notes, nil
}

func (b *builder) enter() error {
	if err := unix.Fchdir(b.root); err != nil {
		return err
	}
	for _, fd := range b.tmpfsMounts {
		if err := errors.Join(unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}), unix.Close(fd)); err != nil {
			return err
		}
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return err
	}
	return errors.Join(unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/"))
}

func (b *builder) apply(m mount) error {
	switch m.Kind {
	case link:
		return b.link(m)
	case hide, freeze, pin:
		if err := b.cover(m); !errors.Is(err, unix.ENOENT) {
			return err
		}
		return b.cover(m) // The host has just removed or replaced it.
	}
	tree, err := b.source(m)
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	point, err := b.mountPoint(m.Target, isFolder(tree), m.Kind == workspace || m.Optional)
	if err != nil {
		return err
	}
	defer unix.Close(point)
	return attach(tree, point)
}

// cover mounts over something that is there. What is missing or out of reach needs no cover.
func (b *builder) cover(m mount) error {
	point, err := b.open(m.Target)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EACCES) {
		return nil
	} else if err != nil {
		return err
	}
	defer unix.Close(point)
	var tree int
	switch {
	case m.Kind == pin:
		tree, err = cloneTree(point, "")
	case m.Kind == freeze:
		tree, err = restricted(point, "", readOnlyFlags)
	case isFolder(point):
		tree, err = b.source(mount{Kind: empty})
	default:
		tree, err = restricted(unix.AT_FDCWD, "/dev/null", readOnlyFlags) // Without devices, it cannot be opened.
	}
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	return attach(tree, point)
}

func (b *builder) link(m mount) error {
	parent, err := b.mountPoint(filepath.Dir(m.Target), true, false)
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	name := filepath.Base(m.Target)
	if text, err := readLink(parent, name); err == nil && text == m.Source {
		return nil
	} else if err == nil {
		_ = unix.Unlinkat(parent, name, 0) // If it stays, the next call says so.
	}
	err = unix.Symlinkat(m.Source, parent, name)
	// An earlier start made a mount point here, where the host now has a link.
	if errors.Is(err, unix.EEXIST) && moveAside(parent, name) == nil {
		err = unix.Symlinkat(m.Source, parent, name)
	}
	return err
}

func moveAside(parent int, name string) error {
	return unix.Renameat(parent, name, parent, name+"."+strings.ToLower(rand.Text()[:6]))
}

// open returns a handle on a path in the new tree. Only the last part may be a link.
func (b *builder) open(path string) (int, error) {
	return unix.Openat2(b.root, "."+path, &unix.OpenHow{
		Flags:   unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_NO_SYMLINKS,
	})
}

// mountPoint returns a handle on a mount point, and makes it if it is missing. With force, anything in the way is
// renamed.
func (b *builder) mountPoint(path string, folder, force bool) (int, error) {
	point, err := b.open(path)
	if err == nil {
		if fileType(point) != unix.S_IFLNK && isFolder(point) == folder {
			return point, nil
		}
		_ = unix.Close(point)
	}
	parent, parentErr := b.mountPoint(filepath.Dir(path), true, force)
	if parentErr != nil {
		return -1, parentErr
	}
	defer unix.Close(parent)
	name := filepath.Base(path)
	err = makePoint(parent, name, folder)
	switch {
	case errors.Is(err, unix.EEXIST) && force:
		err = moveAside(parent, name)
	case errors.Is(err, unix.EROFS), errors.Is(err, unix.EACCES):
		err = b.replaceWithTmpfs(filepath.Dir(path), parent)
	case err == nil:
		return b.open(path)
	}
	if err != nil {
		return -1, err
	}
	return b.mountPoint(path, folder, false)
}

// replaceWithTmpfs covers a read-only folder with a tmpfs that has the same entries, so that one more can be added. A
// folder that the sandbox may not read becomes empty.
func (b *builder) replaceWithTmpfs(path string, folder int) error {
	var names []string
	if fd, err := unix.Openat(folder, ".", unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
		dir := os.NewFile(uintptr(fd), path)
		names, err = dir.Readdirnames(-1)
		if err = errors.Join(err, dir.Close()); err != nil {
			return err
		}
	}
	tmpfs, err := b.newTmpfs()
	if err != nil {
		return err
	}
	if err := attach(tmpfs, folder); err != nil {
		return err
	}
	for _, name := range names {
		// The host may have removed it since the listing.
		if err := copyEntry(folder, tmpfs, name); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	return nil
}

func copyEntry(from, to int, name string) error {
	if text, err := readLink(from, name); err == nil {
		return unix.Symlinkat(text, to, name)
	}
	tree, err := cloneTree(from, name)
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	if err := makePoint(to, name, isFolder(tree)); err != nil {
		return err
	}
	return unix.MoveMount(tree, "", to, name, unix.MOVE_MOUNT_F_EMPTY_PATH)
}

func makePoint(parent int, name string, folder bool) error {
	if folder {
		return unix.Mkdirat(parent, name, 0o755)
	}
	return unix.Mknodat(parent, name, unix.S_IFREG|0o644, 0)
}

func attach(tree, point int) error {
	return unix.MoveMount(tree, "", point, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}

func fileType(fd int) uint32 {
	var stat unix.Stat_t
	_ = unix.Fstat(fd, &stat) // It does not fail on an open handle.
	return stat.Mode & unix.S_IFMT
}

func isFolder(fd int) bool { return fileType(fd) == unix.S_IFDIR }

func readLink(parent int, name string) (string, error) {
	text := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(parent, name, text)
	return string(text[:max(n, 0)]), err
}
