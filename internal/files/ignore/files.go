package ignore

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"syscall"

	"sandbox-mcp/internal/files/tree"
)

// Files is the folder that a [Repo] reads its rules from.
type Files interface {
	// Stat describes what is at path, and does not follow a link there. Only Kind, Size and Hash
	// count, and Hash is zero if it is unknown. A path that does not exist gives the zero Entry.
	Stat(path string) (tree.Entry, error)

	// Open streams the file for which Stat gave e.
	Open(path string, e tree.Entry) (io.ReadCloser, error)
}

// Stored returns the files of a stored state, for as long as ctx lasts.
func Stored(ctx context.Context, objects tree.Objects, root tree.Hash) Files {
	return stored{ctx, objects, root}
}

type stored struct {
	ctx     context.Context
	objects tree.Objects
	root    tree.Hash
}

func (s stored) Stat(path string) (tree.Entry, error) {
	return tree.Lookup(s.ctx, s.objects, s.root, path)
}

func (s stored) Open(_ string, e tree.Entry) (io.ReadCloser, error) {
	return s.objects.OpenBlob(s.ctx, e.Hash)
}

// Folder returns the files of a real folder. Nothing outside it is read.
func Folder(root *os.Root) Files { return folder{root} }

type folder struct{ root *os.Root }

func (f folder) Stat(path string) (tree.Entry, error) {
	info, err := f.root.Lstat(path)
	switch {
	case errors.Is(err, syscall.EIO) || errors.Is(err, syscall.EMFILE) || errors.Is(err, fs.ErrClosed):
		return tree.Entry{}, err
	case err == nil && info.IsDir():
		return tree.Entry{Kind: tree.Dir}, nil
	case err == nil && info.Mode().IsRegular():
		return tree.Entry{Kind: tree.File, Size: info.Size()}, nil
	default:
		// Git, too, passes over rules that it cannot reach.
		return tree.Entry{}, nil
	}
}

func (f folder) Open(path string, _ tree.Entry) (io.ReadCloser, error) {
	// The file may have become a pipe since Stat, which would block both the open and a read.
	file, err := f.root.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(fs.ErrNotExist, file.Close())
	}
	return file, nil
}
