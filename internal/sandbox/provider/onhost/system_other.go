//go:build !linux

package onhost

import (
	"os"
	"runtime/debug"
	"time"
)

func executable() (string, error) { return os.Executable() }

type exitWatch struct{ pid int }

func watchExit(pid int) exitWatch { return exitWatch{pid: pid} }

func (w exitWatch) awaitExit(wait time.Duration) bool { return awaitGone(w.pid, wait) }

func (exitWatch) close() {}

func trimMemory() { debug.FreeOSMemory() }
