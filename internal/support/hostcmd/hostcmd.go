// Package hostcmd sets up the programs that run on the host, so that none can hang this process or
// leave children behind when it is cancelled.
package hostcmd

import (
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// pipeTimeout is how long a child that outlives the program may keep its output open.
const pipeTimeout = time.Second

// New returns a command in a session of its own, where it cannot prompt on the user's terminal. The end
// of ctx sends stop to its whole process group.
func New(ctx context.Context, stop syscall.Signal, argv []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.SysProcAttr, cmd.WaitDelay = &syscall.SysProcAttr{Setsid: true}, pipeTimeout
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, stop) }
	return cmd
}

// SocketPair returns a connection and its other end, as a file to give to a child. The caller closes both.
func SocketPair() (*net.UnixConn, *os.File, error) {
	// Not every system can make the sockets close-on-exec in one step, so no fork may come between.
	syscall.ForkLock.RLock()
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(pair[0])
		syscall.CloseOnExec(pair[1])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, nil, err
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "socket"), os.NewFile(uintptr(pair[1]), "socket")
	defer ours.Close()
	conn, err := net.FileConn(ours)
	if err != nil {
		return nil, nil, errors.Join(err, theirs.Close())
	}
	return conn.(*net.UnixConn), theirs, nil
}
