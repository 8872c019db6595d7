package toolcache

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	files "sandbox-mcp/internal/files/folder"
)

// opaque is the attribute of a folder in an overlay's upper layer that hides the folder below it.
const opaque = "user.overlay.opaque"

// CopyTo copies a chosen cache to a new folder that nothing else uses. It shares blocks where the file system can.
// It takes the files that are unchanged from the spare. After an error, the caller removes the folder.
func (c *Cache) CopyTo(ctx context.Context, to string, spare files.Spare) error {
	var folders []entry
	inFolder := map[string][]entry{}
	for _, e := range c.entries {
		if !e.info.IsDir() {
			inFolder[path.Dir(e.path)] = append(inFolder[path.Dir(e.path)], e)
			continue
		}
		folders = append(folders, e)
		if err := os.Mkdir(filepath.Join(to, e.path), 0o700); err != nil {
			return err
		}
	}
	workers, ctx := errgroup.WithContext(ctx)
	workers.SetLimit(runtime.GOMAXPROCS(0))
	for _, folder := range folders {
		workers.Go(func() error {
			return c.copyFolder(ctx, folder, inFolder[folder.path], filepath.Join(to, folder.path), spare)
		})
	}
	if err := workers.Wait(); err != nil {
		return err
	}
	// Modes come last, because a read-only folder could not be filled.
	for _, e := range slices.Backward(folders) {
		if err := setAttributes(filepath.Join(to, e.path), e.info.Mode(), e.info.ModTime()); err != nil {
			return err
		}
	}
	return c.checkFolders()
}

func (c *Cache) copyFolder(ctx context.Context, folder entry, leaves []entry, to string, spare files.Spare) error {
	from, err := c.Root.OpenRoot(folder.path + "/.")
	if err != nil {
		return err
	}
	defer from.Close()
	err = folder.read(from, ".", func(dir *os.File) error {
		value := make([]byte, 1)
		if n, _ := unix.Fgetxattr(int(dir.Fd()), opaque, value); n == 1 { // Most folders have none.
			return unix.Setxattr(to, opaque, value, 0)
		}
		return nil
	})
	for _, e := range leaves {
		if err != nil || ctx.Err() != nil {
			break
		}
		name := filepath.Join(to, e.info.Name())
		if spare.TakeCacheFile(e.info.Sys().(*syscall.Stat_t).Ino, e.changed, unix.AT_FDCWD, name) {
			err = e.check(from.Lstat(e.info.Name()))
		} else {
			err = e.copy(from, name)
		}
	}
	return errors.Join(err, ctx.Err())
}

// AddTo copies a chosen cache's files to a spare. It passes over those that it cannot open.
func (c *Cache) AddTo(ctx context.Context, spare files.Spare) error {
	for _, e := range c.entries {
		if !e.info.Mode().IsRegular() {
			continue
		}
		file, err := c.Root.OpenFile(e.path, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			continue
		}
		if err := errors.Join(spare.AddCacheFile(int(file.Fd())), file.Close(), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}

func (e entry) copy(from *os.Root, to string) error {
	switch {
	case isWhiteout(e.info):
		return unix.Mknod(to, unix.S_IFCHR, 0)
	case e.info.Mode().IsRegular():
		return e.read(from, e.info.Name(), func(file *os.File) error {
			return writeFile(to, io.LimitReader(file, e.info.Size()), e.info.Mode(), e.info.ModTime())
		})
	}
	target, err := from.Readlink(e.info.Name())
	if err != nil {
		return err
	}
	return os.Symlink(target, to)
}

func writeFile(name string, content io.Reader, mode fs.FileMode, modified time.Time) error {
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL|unix.O_NONBLOCK, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	return errors.Join(err, file.Close(), setAttributes(name, mode, modified))
}

// setAttributes keeps the time, since cargo rebuilds a crate whose source looks newer than its output.
func setAttributes(name string, mode fs.FileMode, modified time.Time) error {
	return errors.Join(os.Chmod(name, mode.Perm()), os.Chtimes(name, time.Time{}, modified))
}
