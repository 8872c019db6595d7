package sandbox

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"path"
	"slices"
	"time"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
)

// Files is a sandbox's workspace as an [fs.FS], which can also be written. Links resolve inside the
// sandbox. A change is checkpointed with the next call's.
type Files struct {
	ctx     context.Context
	session *wire.Session
}

// Files returns the workspace, for as long as ctx lasts.
func (b *Conn) Files(ctx context.Context) Files { return Files{ctx, b.Session} }

// at runs an operation on a name that is valid for [fs.FS].
func at(op, name string, run func(wire.Path) error) error {
	err := fs.ErrInvalid
	if fs.ValidPath(name) {
		err = run(wire.Path{Name: name})
	}
	if err != nil {
		return &fs.PathError{Op: op, Path: name, Err: err}
	}
	return nil
}

func (f Files) stat(method wire.Method[wire.Path, wire.FileInfo], name string) (info fileInfo, err error) {
	err = at("stat", name, func(p wire.Path) (err error) {
		info.file, err = method.Call(f.ctx, f.session, p)
		return err
	})
	info.file.Name = path.Base(name)
	return info, err
}

// Stat implements [fs.StatFS].
func (f Files) Stat(name string) (fs.FileInfo, error) { return f.stat(wire.Stat, name) }

// Lstat implements [fs.ReadLinkFS].
func (f Files) Lstat(name string) (fs.FileInfo, error) { return f.stat(wire.Lstat, name) }

// ReadLink implements [fs.ReadLinkFS].
func (f Files) ReadLink(name string) (string, error) {
	info, err := f.stat(wire.Lstat, name)
	if err == nil && info.Mode()&fs.ModeSymlink == 0 {
		err = &fs.PathError{Op: "readlink", Path: name, Err: fs.ErrInvalid}
	}
	return info.file.Target, err
}

// ReadDir implements [fs.ReadDirFS].
func (f Files) ReadDir(name string) (entries []fs.DirEntry, err error) {
	err = at("readdir", name, func(p wire.Path) error {
		files, err := wire.ReadDir(f.ctx, f.session, p)
		if slices.ContainsFunc(files, func(file wire.FileInfo) bool { return !tree.ValidName(file.Name) }) {
			return errs.Corrupt.Errorf("the sandbox listed a name that no file can have")
		}
		for _, file := range files {
			entries = append(entries, fs.FileInfoToDirEntry(fileInfo{file}))
		}
		return err
	})
	return entries, err
}

// Open implements [fs.FS].
func (f Files) Open(name string) (fs.File, error) {
	info, err := f.stat(wire.Stat, name)
	if err != nil {
		return nil, err
	}
	opened := &file{info: info}
	if info.IsDir() {
		opened.entries, err = f.ReadDir(name)
	} else {
		err = at("open", name, func(p wire.Path) (err error) {
			opened.content, _, err = wire.Open(f.ctx, f.session, wire.OpenRequest{Path: p})
			return err
		})
	}
	if err != nil {
		return nil, err
	}
	return opened, nil
}

// WriteFile replaces a file with all of content, and makes its parents.
func (f Files) WriteFile(name string, content io.Reader, mode fs.FileMode) error {
	return at("write", name, func(p wire.Path) error {
		_, err := wire.Create(f.ctx, f.session, wire.CreateRequest{Path: p, Mode: &mode}, content)
		return err
	})
}

// MkdirAll makes a folder and its parents.
func (f Files) MkdirAll(name string, mode fs.FileMode) error {
	return at("mkdir", name, func(p wire.Path) error {
		_, err := wire.Mkdir.Call(f.ctx, f.session, wire.MkdirRequest{Path: p, Mode: mode})
		return err
	})
}

// RemoveAll removes a path with all beneath it. One that does not exist is no error.
func (f Files) RemoveAll(name string) error {
	return at("remove", name, func(p wire.Path) error {
		_, err := wire.Remove.Call(f.ctx, f.session, wire.RemoveRequest{Path: p, All: true})
		return err
	})
}

// Rename moves a file, link or folder.
func (f Files) Rename(from, to string) error {
	return at("rename", from, func(source wire.Path) error {
		return at("to", to, func(target wire.Path) error {
			_, err := wire.Rename.Call(f.ctx, f.session, wire.RenameRequest{From: source, To: target})
			return err
		})
	})
}

type fileInfo struct{ file wire.FileInfo }

func (i fileInfo) Name() string       { return i.file.Name }
func (i fileInfo) Size() int64        { return i.file.Size }
func (i fileInfo) Mode() fs.FileMode  { return i.file.Mode }
func (i fileInfo) ModTime() time.Time { return i.file.ModTime }
func (i fileInfo) IsDir() bool        { return i.file.Mode.IsDir() }
func (i fileInfo) Sys() any           { return nil }

// A file has content, or as a folder the entries that are still to be read.
type file struct {
	info    fileInfo
	content io.ReadCloser
	entries []fs.DirEntry
}

func (f *file) Stat() (fs.FileInfo, error) { return f.info, nil }

func (f *file) Read(p []byte) (int, error) {
	if f.content == nil {
		return 0, &fs.PathError{Op: "read", Path: f.info.Name(), Err: errors.New("is a folder")}
	}
	return f.content.Read(p)
}

func (f *file) ReadDir(n int) ([]fs.DirEntry, error) {
	switch {
	case f.content != nil:
		return nil, &fs.PathError{Op: "readdir", Path: f.info.Name(), Err: errors.New("is not a folder")}
	case n > 0 && len(f.entries) == 0:
		return nil, io.EOF
	case n <= 0 || n > len(f.entries):
		n = len(f.entries)
	}
	some := f.entries[:n:n]
	f.entries = f.entries[n:]
	return some, nil
}

func (f *file) Close() error {
	if f.content == nil {
		return nil
	}
	return f.content.Close()
}
