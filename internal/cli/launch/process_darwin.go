package launch

import "syscall"

// clientAttributes cannot tie the client to the launcher here. Without a launcher, each of its steps fails.
func clientAttributes() *syscall.SysProcAttr { return nil }
