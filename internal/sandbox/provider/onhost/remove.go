package onhost

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// maxOpenDepth bounds the folders that a removal holds open.
const maxOpenDepth = 32

// RemoveTree removes a folder of any depth, whatever the modes in it. It follows no link, and succeeds
// if the folder is missing.
func RemoveTree(path string) error {
	top, err := openForRemoval(unix.AT_FDCWD, path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return &fs.PathError{Op: "remove", Path: path, Err: err}
	}
	defer top.Close()
	r := remover{top: int(top.Fd())}
	r.pending, err = top.Readdirnames(-1)
	for err == nil && len(r.pending) > 0 {
		name := r.pending[0]
		r.pending = r.pending[1:]
		if err = r.remove(r.top, name, 0); err != nil {
			err = &fs.PathError{Op: "remove", Path: filepath.Join(path, name), Err: err}
		}
	}
	if err != nil {
		return err
	}
	return os.Remove(path)
}

// A remover moves folders that lie too deep up to the top, where they wait their turn.
type remover struct {
	top     int
	pending []string
}

func (r *remover) remove(parent int, name string, depth int) error {
	err := unix.Unlinkat(parent, name, 0)
	if err == nil || errors.Is(err, unix.ENOENT) {
		return nil
	}
	folder, openErr := openForRemoval(parent, name)
	if errors.Is(openErr, unix.ENOTDIR) {
		return err
	} else if openErr != nil {
		return openErr
	}
	defer folder.Close()
	if depth == maxOpenDepth {
		moved := rand.Text()
		r.pending = append(r.pending, moved)
		return unix.Renameat(parent, name, r.top, moved)
	}
	names, err := folder.Readdirnames(-1)
	if err != nil {
		return err
	}
	for _, child := range names {
		if err := r.remove(int(folder.Fd()), child, depth+1); err != nil {
			return err
		}
	}
	return unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
}

func openForRemoval(parent int, name string) (*os.File, error) {
	var stat unix.Stat_t
	if err := unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return nil, err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return nil, unix.ENOTDIR
	}
	if stat.Mode&0o700 != 0o700 {
		if err := unix.Fchmodat(parent, name, 0o700, 0); err != nil {
			return nil, err
		}
	}
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}
