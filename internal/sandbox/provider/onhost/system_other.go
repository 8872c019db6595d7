//go:build !linux

package onhost

import (
	"os"
	"path/filepath"
	"runtime/debug"
	"time"
)

func executable() (string, error) { return os.Executable() }

// withShortPath calls use with a short name for the folder. TMPDIR is itself long on macOS.
func withShortPath(folder Folder, use func(short Folder) error) error {
	dir, err := os.MkdirTemp("/tmp", "sandbox-mcp")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	link := filepath.Join(dir, "f")
	if err := os.Symlink(string(folder), link); err != nil {
		return err
	}
	return use(Folder(link))
}

type exitWatch struct{ pid int }

func watchExit(pid int) exitWatch { return exitWatch{pid: pid} }

func (w exitWatch) awaitExit(wait time.Duration) bool { return awaitGone(w.pid, wait) }

func (exitWatch) close() {}

func trimMemory() { debug.FreeOSMemory() }
