// Package hostcmd sets up the programs that run on the host, so that none can hang this process or
// leave children behind when it is cancelled.
package hostcmd

import (
	"context"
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
