package pack

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/support/errs"
)

// Packs leave a twentieth of the disk free, or maxMinFree if that is less.
const (
	minFreeShare = 20
	maxMinFree   = 64 << 20
)

// Folder is a [Bucket] of files. It is the path of a folder, which the first pack creates.
type Folder string

func diskError(err error) error {
	if err == nil {
		return nil
	}
	return errs.Unavailable.Errorf("cannot use the state folder: %w; see that its disk has free space and is writable", err)
}

func (f Folder) path(name string) string { return filepath.Join(string(f), filepath.Base(name)) }

// Create implements [Bucket].
func (f Folder) Create(name string) (Draft, error) {
	if err := os.MkdirAll(string(f), 0o700); err != nil {
		return nil, diskError(err)
	}
	file, err := os.OpenFile(f.path(name), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, diskError(err)
	}
	return &fileDraft{File: file}, nil
}

// Replace implements [Bucket].
func (f Folder) Replace(_ context.Context, name string, content []byte) error {
	if err := os.MkdirAll(string(f), 0o700); err != nil {
		return diskError(err)
	}
	return diskError(atomicfile.Replace(f.path(name), content, 0o600))
}

// Open implements [Bucket].
func (f Folder) Open(_ context.Context, name string, start, length int64) (io.ReadCloser, error) {
	file, err := os.Open(f.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrMissing
	} else if err != nil {
		return nil, diskError(err)
	}
	return classified{io.NewSectionReader(file, start, length), file, diskError}, nil
}

// List implements [Bucket].
func (f Folder) List(context.Context) (map[string]int64, error) {
	entries, err := os.ReadDir(string(f))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, diskError(err)
	}
	sizes := make(map[string]int64, len(entries))
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			sizes[entry.Name()] = info.Size()
		}
	}
	return sizes, nil
}

// Remove implements [Bucket].
func (f Folder) Remove(_ context.Context, name string) error {
	if err := os.Remove(f.path(name)); !errors.Is(err, fs.ErrNotExist) {
		return diskError(err)
	}
	return nil
}

// Ping implements [Bucket].
func (f Folder) Ping(context.Context) error {
	_, err := os.Stat(filepath.Dir(string(f)))
	return diskError(err)
}

// Close implements [Bucket].
func (Folder) Close() error { return nil }

type fileDraft struct {
	*os.File
	// A sync that failed may have dropped the data, and a second one would not say so.
	syncErr error
}

func (d *fileDraft) WriteAt(p []byte, offset int64) (int, error) {
	// A command that is about to fill the disk gets stopped. The checkpoint of its file must not then fill the disk
	// instead.
	var disk unix.Statfs_t
	if unix.Fstatfs(int(d.Fd()), &disk) == nil && disk.Blocks > 0 {
		unit := uint64(disk.Bsize)
		if disk.Bavail*unit < uint64(len(p))+min(disk.Blocks*unit/minFreeShare, maxMinFree) {
			return 0, &fs.PathError{Op: "write", Path: d.Name(), Err: unix.ENOSPC}
		}
	}
	n, err := d.File.WriteAt(p, offset)
	if err == nil {
		startWriteBack(d.File, offset, int64(n))
	}
	return n, err
}

func (d *fileDraft) Seal(context.Context, int64) error {
	if d.syncErr == nil {
		d.syncErr = d.Sync()
	}
	if d.syncErr != nil {
		return diskError(d.syncErr)
	}
	// The folder may be new as well, and made by a process that has yet to sync it.
	folder := filepath.Dir(d.Name())
	return errors.Join(SyncFolder(folder), SyncFolder(filepath.Dir(folder)))
}

// SyncFolder makes the names in a folder durable.
func SyncFolder(path string) error {
	folder, err := os.Open(path)
	if err != nil {
		return diskError(err)
	}
	defer folder.Close()
	return diskError(folder.Sync())
}
