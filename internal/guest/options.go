// Package guest is the program inside a sandbox. It runs commands and keeps their output, works on
// files, and carries connections, for any number of hosts at once, and needs no tool in the sandbox.
//
// It reaps every child of its process, so code in it must not start one through os/exec.
package guest

import (
	"net"
	"os"
	"time"

	"sandbox-mcp/internal/guest/proc"
)

// Options configures a guest. Commands inherit its environment.
type Options struct {
	Root     string       // the workspace's absolute path
	State    string       // a private folder on a disk, for long output and the workspace's index
	Listener net.Listener // where hosts connect; the guest closes it
	Linger   bool         // keep running with no connection

	// Grace is how long a guest that does not linger outlives its last connection. Zero is 3 seconds.
	Grace time.Duration

	// Notes are what the provider has to say about this sandbox, for [wire.GuestInfo].
	Notes []string

	// Guarded refuses connections from the sandbox's own processes, for a Unix socket that they can reach.
	// It admits peers outside the PID namespace, and those that an engine started in it.
	Guarded bool

	// Secret, if set, is what every connection must start with. See [wire.SecretVariable].
	Secret string

	// Hashed says that Secret is the SHA-256, in hex, of the 64 bytes that a connection must start with.
	// Commands may know that, as they do in a pod, where nothing given to the guest can be kept from them.
	Hashed bool

	// CloseParents takes the right to write from the folders above Root. They must be the sandbox's own.
	CloseParents bool

	// PIDs, if not zero, bounds the processes and threads. Where the kernel lets commands pass it, the guest stops one.
	PIDs int64

	// Cgroups are the open folders of the cgroups that limit the sandbox: one for version 2, or one
	// for each controller. If nil, the guest looks under /sys/fs/cgroup.
	Cgroups []*os.File
}

// A workspace is what handlers know of the sandbox.
type workspace struct {
	root  string
	state string
	table *proc.Table

	// busy reports whether any process but the guest's own is alive in the sandbox. It is cheap.
	busy func() bool
}
