package onhost

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/fxamacker/cbor/v2"
	"golang.org/x/sys/unix"
)

// self still names this program after an upgrade has replaced its file.
const self = "/proc/self/exe"

func executable() (string, error) { return self, nil }

// Handover replaces a launched process with a fresh copy of the program, in which [Inherit] gives these settings.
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
	if err := unix.Dup3(fd, settingsFD, 0); err != nil {
		return err
	}
	return unix.Exec(self, os.Args, os.Environ())
}

// withShortPath calls use with a short name for the folder.
func withShortPath(folder Folder, use func(short Folder) error) error {
	dir, err := os.Open(string(folder))
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(Folder(fmt.Sprintf("/proc/self/fd/%d", dir.Fd())))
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

func (w exitWatch) within(wait time.Duration) bool {
	if w.fd < 0 {
		return goneWithin(w.pid, wait)
	}
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(w.fd), Events: unix.POLLIN}}, int(wait.Milliseconds()))
	return ready > 0
}

func (w exitWatch) close() {
	if w.fd >= 0 {
		_ = unix.Close(w.fd)
	}
}
