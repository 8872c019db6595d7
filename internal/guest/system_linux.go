package guest

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/proc"
)

// hideProcess stops other processes of the same user from reading this one's memory and descriptors.
func hideProcess() error {
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fmt.Errorf("hide the guest from commands: %w", err)
	}
	return nil
}

// isolateProcess hides the process and keeps its open descriptors from commands. It reports whether the orphans of
// commands become its children.
func isolateProcess() (adopts bool, err error) {
	open, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return false, fmt.Errorf("the guest needs /proc: %w", err)
	}
	for _, entry := range open {
		if fd, _ := strconv.Atoi(entry.Name()); fd > unix.Stderr {
			unix.CloseOnExec(fd)
		}
	}
	return os.Getpid() == 1 || unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == nil, hideProcess()
}

// outsidePeer returns the process at the other end of a Unix socket, and refuses one that a command could have started.
// Only a process that was put into the PID namespace from outside has no parent in it.
func outsidePeer(socket *net.UnixConn) (int, error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *unix.Ucred
	var peerErr error
	err = raw.Control(func(fd uintptr) { peer, peerErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err := cmp.Or(err, peerErr); err != nil {
		return 0, fmt.Errorf("refused: %w", err)
	}
	pid := int(peer.Pid)
	if pid == os.Getpid() {
		return 0, errUnknownPeer
	}
	if parent, ok := proc.Parent(pid); pid != 0 && (!ok || parent != 0) {
		return 0, errors.New("refused: only the host may connect to the guest")
	}
	return pid, nil
}

// hasOtherProcesses reports whether the guest has a PID namespace of its own with a process in it that is not known.
func hasOtherProcesses(known map[int]bool) bool {
	return os.Getpid() == 1 && slices.ContainsFunc(proc.PIDs(), func(pid int) bool { return pid != 1 && !known[pid] })
}
