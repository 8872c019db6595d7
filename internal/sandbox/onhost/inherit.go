package onhost

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"

	"github.com/fxamacker/cbor/v2"
	"golang.org/x/sys/unix"
)

// The descriptors that a guest starts with.
const (
	socketFD = 3 + iota
	aliveFD
	settingsFD
	statusFD

	// FirstExtraFD is the descriptor of the first of a [Launch]'s ExtraFiles.
	FirstExtraFD
)

// Inherit is the first step of a process that a [Launch] started. It marks the environment as running,
// and decodes the settings.
func Inherit(settings any) error {
	if err := unix.FcntlFlock(aliveFD, unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}); err != nil {
		return fmt.Errorf("lock the sandbox (only sandbox-mcp itself runs this command): %w", err)
	}
	// Paths may hold any bytes.
	mode, err := cbor.DecOptions{UTF8: cbor.UTF8DecodeInvalid}.DecMode()
	if err != nil {
		return err
	}
	fd, err := unix.Dup(settingsFD) // The number itself stays taken, for a handover.
	if err != nil {
		return err
	}
	pipe := os.NewFile(uintptr(fd), "settings")
	defer pipe.Close()
	return mode.NewDecoder(pipe).Decode(settings)
}

// Ready tells the host that the start succeeded, and returns the socket to serve. From here on, no
// child inherits a descriptor of the launch.
func Ready() (net.Listener, error) {
	unix.CloseOnExec(aliveFD)
	unix.CloseOnExec(statusFD)
	_ = unix.Close(settingsFD)
	closeStrays()
	socket := os.NewFile(socketFD, "socket")
	listener, err := net.FileListener(socket)
	if err = errors.Join(err, socket.Close()); err != nil {
		return nil, err
	}
	// If the host has died, the guest serves the next one.
	_, _ = unix.Write(statusFD, []byte("\n"))
	return listener, nil
}

// closeStrays closes the descriptors that whatever started the server left open to its children.
func closeStrays() {
	dir, err := os.Open("/dev/fd")
	if err != nil {
		return
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(-1)
	for _, name := range names {
		fd, _ := strconv.Atoi(name)
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); fd >= FirstExtraFD && err == nil && flags&unix.FD_CLOEXEC == 0 {
			_ = unix.Close(fd)
		}
	}
}

// Exit reports the error of a launched process, if any, and returns its exit code.
func Exit(err error) int {
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, "sandbox-mcp:", err)
	_, _ = unix.Write(statusFD, []byte(strconv.Quote(err.Error())+"\n"))
	return 1
}
