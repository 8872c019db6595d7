package onhost

import (
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"strings"
	"time"

	"github.com/fxamacker/cbor/v2"
	"golang.org/x/sys/unix"
)

// self still names this program after an upgrade has replaced its file.
const self = "/proc/self/exe"

func executable() (string, error) { return self, nil }

// Handover replaces the process with a fresh copy of the program, in which [Inherit] gives these settings.
func Handover(settings any) error {
	fd, err := unix.MemfdCreate("settings", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), "settings")
	defer file.Close()
	if err := cbor.NewEncoder(file).Encode(settings); err != nil {
		return err
	}
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	if err := unix.Dup2(fd, unix.Stdin); err != nil {
		return err
	}
	return unix.Exec(self, os.Args, append(os.Environ(), handoverVariable+"=1"))
}

// An exitWatch sees a process end even if nothing reaps it. For the first process of a PID namespace,
// that is after all the others have ended.
type exitWatch struct{ pid, fd int }

func watchExit(pid int) exitWatch {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		fd = -1
	}
	return exitWatch{pid: pid, fd: fd}
}

func (w exitWatch) awaitExit(wait time.Duration) bool {
	if w.fd < 0 {
		return awaitGone(w.pid, wait)
	}
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(w.fd), Events: unix.POLLIN}}, int(wait.Milliseconds()))
	return ready > 0
}

func (w exitWatch) close() {
	if w.fd >= 0 {
		_ = unix.Close(w.fd)
	}
}

// trimMemory gives back what only the program's start needed: its garbage, and the pages of code and
// tables of libraries that a guest never calls. A page that is needed again comes from the page cache.
func trimMemory() {
	debug.FreeOSMemory()
	maps, _ := os.ReadFile("/proc/self/smaps")
	var start, end uintptr
	for line := range strings.Lines(string(maps)) {
		fields := strings.Fields(line)
		switch {
		case len(fields) >= 5 && !strings.HasSuffix(fields[0], ":"):
			start, end = 0, 0
			if readOnlyFile := !strings.Contains(fields[1], "w") && fields[4] != "0"; readOnlyFile {
				_, _ = fmt.Sscanf(fields[0], "%x-%x", &start, &end)
			}
		case len(fields) > 1 && fields[0] == "Anonymous:" && fields[1] == "0" && end > start: // Relocated pages cannot be read again.
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, start, end-start, unix.MADV_DONTNEED)
		}
	}
}
