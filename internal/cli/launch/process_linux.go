package launch

import "syscall"

// clientAttributes end the client if the launcher is killed, since it could do nothing more.
func clientAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM} }
