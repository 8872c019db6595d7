package testenv

import (
	"os"
	"os/exec"
	"sync"
	"syscall"
)

// probeNamespaces unshares the mount namespace as a second step, because that needs a capability in the
// new user namespace, which is what AppArmor withholds.
var probeNamespaces = sync.OnceValue(func() error {
	cmd := exec.Command("/bin/sh", "-c", ":") //nolint:noctx // It ends at once.
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:   syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID | syscall.CLONE_NEWNET,
		Unshareflags: syscall.CLONE_NEWNS,
		UidMappings:  []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings:  []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
	return cmd.Run()
})
