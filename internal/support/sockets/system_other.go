//go:build !linux

package sockets

import (
	"os"
	"path/filepath"
)

// withShortPath calls use with a short name for the folder. TMPDIR is itself long on macOS.
func withShortPath(folder string, use func(short string) error) error {
	dir, err := os.MkdirTemp("/tmp", "sandbox-mcp")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	link := filepath.Join(dir, "f")
	if err := os.Symlink(folder, link); err != nil {
		return err
	}
	return use(link)
}
