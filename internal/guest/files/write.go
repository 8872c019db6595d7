package files

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/guest/wire/content"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	newFileMode   = 0o666 // less the umask, as for a command
	newFolderMode = 0o777
	maxSample     = 16 << 20
)

func stagingName() string { return folder.TempPrefix + rand.Text() }

// checkRoom must come before the lock is taken, since it releases the slot.
func (f *server) checkRoom(bytes int) (err error) {
	threads.Disk.Without(func() { err = f.admit(int64(bytes)) })
	return err
}

func (f *server) write(_ context.Context, request wire.WriteRequest) (wire.WriteResult, error) {
	if err := f.checkRoom(len(request.Content)); err != nil {
		return wire.WriteResult{}, err
	}
	f.changing.Lock()
	defer f.changing.Unlock()
	data, keptCRLF := request.Content, false
	if request.Text {
		old, err := f.sample(request.Path)
		if err != nil {
			return wire.WriteResult{}, err
		}
		if data, keptCRLF, err = content.Write(old, request); err != nil {
			return wire.WriteResult{}, err
		}
	}
	result, err := f.replace(wire.CreateRequest{Path: request.Path, Mode: request.Mode}, new(sync.Mutex), writeAll(data))
	result.KeptCRLF = keptCRLF
	return result, err
}

// sample returns enough of a file to tell how it is saved, or nothing if there is none that may be read.
func (f *server) sample(path wire.Path) ([]byte, error) {
	file, _, err := f.open(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxSample+utf8.UTFMax))
	if len(data) == maxSample+utf8.UTFMax {
		data = []byte(text.Head(string(data), maxSample))
	}
	return data, err
}

func writeAll(data []byte) func(*os.File) error {
	return func(file *os.File) error {
		_, err := file.Write(data)
		return err
	}
}

func (f *server) receive(_ context.Context, request wire.CreateRequest, stream host) error {
	result, err := f.replace(request, &f.changing, func(file *os.File) error {
		if err := stream.Send(wire.None{}); err != nil {
			return err
		}
		return folder.WriteWithHoles(file, stream)
	})
	if err != nil {
		return err
	}
	return stream.Send(result)
}

func (f *server) edit(_ context.Context, request wire.EditRequest) (wire.EditResult, error) {
	added := 0
	for _, edit := range request.Edits {
		added += max(len(edit.New)-len(edit.Old), 0)
	}
	if err := f.checkRoom(added); err != nil {
		return wire.EditResult{}, err
	}
	f.changing.Lock()
	defer f.changing.Unlock()
	file, info, err := f.open(request.Path)
	if err != nil {
		return wire.EditResult{}, err
	}
	defer file.Close()
	if info.Size() > wire.MaxEdit {
		return wire.EditResult{}, errs.LimitExceeded.Errorf("%s is larger than the %s that edit takes; use a command", request.Path.Name, text.Size(wire.MaxEdit))
	}
	data := bytes.NewBuffer(make([]byte, 0, info.Size()+bytes.MinRead))
	if _, err := data.ReadFrom(io.LimitReader(file, 2*wire.MaxEdit)); err != nil {
		return wire.EditResult{}, err
	}
	if int64(data.Len()) != info.Size() {
		return wire.EditResult{}, errs.Conflict.Errorf("%s is changing while it is read; try again when its writer has finished", request.Path.Name)
	}
	charset, err := content.LookupCharset(request.Charset)
	if err != nil {
		return wire.EditResult{}, err
	}
	var result wire.EditResult
	before := content.Decode(request.Path.Name, data.Bytes(), charset)
	var after content.File
	if request.Whole != nil {
		after, err = before.Swap(request.Whole.Old, request.Whole.New)
	} else {
		after, result, err = before.Edit(request.Edits)
	}
	result.Path = file.Name()
	if err == nil && after.Text != before.Text {
		_, err = f.replace(wire.CreateRequest{Path: wire.Path{Name: file.Name()}}, new(sync.Mutex), writeAll(after.Bytes()))
	}
	return result, err
}

// replace has fill write a new file, and moves that into place while it holds lock.
func (f *server) replace(request wire.CreateRequest, lock sync.Locker, fill func(*os.File) error) (wire.WriteResult, error) {
	path, err := f.resolve(request.Path, true)
	if err != nil {
		return wire.WriteResult{}, err
	}
	old, err := os.Lstat(path)
	switch {
	case strings.HasSuffix(request.Path.Name, "/") || (err == nil && old.IsDir()):
		err = syscall.EISDIR
	case err == nil:
		err = refuseSpecial(request.Path.Name, old.Mode())
		request.Mode = cmp.Or(request.Mode, new(old.Mode()))
	case errors.Is(err, fs.ErrNotExist):
		err = nil
	}
	if err != nil {
		return wire.WriteResult{}, err
	}
	made, err := makeParents(filepath.Dir(path))
	if err == nil {
		err = stage(path, request, lock, fill)
	}
	for i := len(made) - 1; i >= 0 && err != nil; i-- {
		_ = unix.Rmdir(made[i])
	}
	return wire.WriteResult{Created: old == nil, Path: path}, err
}

// makeParents returns the folders that it made, outermost first, so that a failed write can leave none.
func makeParents(path string) ([]string, error) {
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	made, err := makeParents(filepath.Dir(path))
	if err != nil {
		return made, err
	}
	if err := os.Mkdir(path, newFolderMode); errors.Is(err, fs.ErrExist) {
		return made, nil
	} else if err != nil {
		return made, err
	}
	return append(made, path), nil
}

func stage(path string, request wire.CreateRequest, lock sync.Locker, fill func(*os.File) error) (err error) {
	folder, err := OpenFolder(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer unix.Close(folder)
	name := stagingName()
	fd, err := createUnnamed(folder)
	unnamed := err == nil
	if !unnamed {
		if fd, err = unix.Openat(folder, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, newFileMode); err != nil {
			return err
		}
	}
	defer func() {
		if err != nil {
			_ = unix.Unlinkat(folder, name, 0)
		}
	}()
	file := os.NewFile(uintptr(fd), path)
	if err = fill(file); err == nil && request.Mode != nil {
		err = file.Chmod(*request.Mode)
	}
	if err == nil && unnamed {
		err = nameUnnamed(fd, folder, name)
	}
	if err = cmp.Or(err, closeBeforeExec(file)); err == nil && !request.ModTime.IsZero() {
		at := unix.NsecToTimespec(request.ModTime.UnixNano())
		err = unix.UtimesNanoAt(folder, name, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
	}
	if err != nil {
		return err
	}
	lock.Lock()
	defer lock.Unlock()
	return unix.Renameat(folder, name, folder, filepath.Base(path))
}

// closeBeforeExec closes a file, and waits for any fork that holds a copy of its descriptor. A program cannot be run
// while it is open for writing.
func closeBeforeExec(file *os.File) error {
	err := file.Close()
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return err
}

func (f *server) mkdir(_ context.Context, request wire.MkdirRequest) (wire.None, error) {
	path, err := f.resolve(request.Path, true)
	if err != nil {
		return wire.None{}, err
	}
	if _, err := makeParents(filepath.Dir(path)); err != nil {
		return wire.None{}, err
	}
	return wire.None{}, os.MkdirAll(path, cmp.Or(request.Mode.Perm(), 0o755))
}

func (f *server) remove(_ context.Context, request wire.RemoveRequest) (wire.None, error) {
	path, err := f.resolve(request.Path, false)
	if err != nil {
		return wire.None{}, err
	}
	if root, _ := filepath.EvalSymlinks(f.root); tree.Within(root, path) {
		return wire.None{}, errs.InvalidArgument.Errorf("%s holds the whole workspace; remove what is in it", request.Path.Name)
	}
	if request.All {
		return wire.None{}, os.RemoveAll(path)
	}
	return wire.None{}, os.Remove(path)
}

func (f *server) symlink(_ context.Context, request wire.SymlinkRequest) (wire.None, error) {
	path, err := f.resolve(request.Path, false)
	if err != nil {
		return wire.None{}, err
	}
	if _, err := makeParents(filepath.Dir(path)); err != nil {
		return wire.None{}, err
	}
	staged := filepath.Join(filepath.Dir(path), stagingName())
	if err := os.Symlink(request.Target, staged); err != nil {
		return wire.None{}, err
	}
	if err = unix.Rename(staged, path); err != nil {
		_ = os.Remove(staged)
	}
	return wire.None{}, err
}
