// Package atomicfile replaces a small file of the user's, such as a settings file. A reader, also one
// that comes after a crash, finds the old content or the new, and never a part.
package atomicfile

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// Replace gives path this content. A file that exists keeps its mode, and its owner where that can be set.
// A new one gets mode, and the folders that it lacks. A link is replaced, not followed.
func Replace(path string, content []byte, mode fs.FileMode) error {
	folder := filepath.Dir(path)
	if err := os.MkdirAll(folder, mode|mode>>2&0o111); err != nil { // whoever may read the file may enter
		return err
	}
	temp, err := os.CreateTemp(folder, "."+filepath.Base(path)+".*")
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	if old, err := os.Stat(path); err == nil {
		mode = old.Mode().Perm()
		if owner, ok := old.Sys().(*syscall.Stat_t); ok {
			_ = temp.Chown(int(owner.Uid), int(owner.Gid)) // it matters under sudo, and only root can
		}
	}
	_, err = temp.Write(content)
	if err := errors.Join(err, temp.Chmod(mode), temp.Sync(), temp.Close()); err != nil {
		return err
	}
	return os.Rename(temp.Name(), path)
}

// ContentLost reports whether content is what a power cut leaves of a small file that was written without
// [Replace] and not synced: nothing, or only zeros.
func ContentLost(content []byte) bool { return len(bytes.TrimLeft(content, "\x00")) == 0 }
