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
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// opaque is the attribute of a folder in an overlay's upper layer that hides the folder below it.
const opaque = "user.overlay.opaque"

// CopyTo copies a chosen cache to a new folder that nothing else uses. It shares blocks where the file system can.
// After an error, the caller removes the folder.
func (c *Cache) CopyTo(ctx context.Context, to string) error {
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
		workers.Go(func() error { return c.copyFolder(ctx, folder, inFolder[folder.path], filepath.Join(to, folder.path)) })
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

func (c *Cache) copyFolder(ctx context.Context, folder entry, files []entry, to string) error {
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
	for _, e := range files {
		if err != nil || ctx.Err() != nil {
			break
		}
		err = e.copy(from, filepath.Join(to, e.info.Name()))
	}
	return errors.Join(err, ctx.Err())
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
