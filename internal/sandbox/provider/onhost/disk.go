package onhost

import (
	"context"
	"io/fs"
	"path/filepath"
	"syscall"
)

// DiskUse implements [provider.Provider]. It passes over what it cannot read.
func (e *Environments) DiskUse(ctx context.Context, id string) (size int64, err error) {
	const blockSize = 512
	folder, err := e.Folder(id)
	if err != nil {
		return 0, err
	}
	err = filepath.WalkDir(string(folder), func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return ctx.Err()
		}
		if info, err := entry.Info(); err == nil {
			stat := info.Sys().(*syscall.Stat_t)
			links := int64(1)
			if !info.IsDir() {
				links = max(int64(stat.Nlink), 1)
			}
			size += stat.Blocks * blockSize / links
		}
		return ctx.Err()
	})
	return size, err
}
