// Package guest is the program inside a sandbox. It runs commands and keeps their output, works on files, and carries
// connections, for any number of hosts at once. It needs no other program in the sandbox. A host is a sandbox-mcp
// process that is connected to the guest; package wire is the protocol between them.
//
// It reaps every child of its process, so code in it must not start one through os/exec.
package guest

import (
	"net"
)

// Options configures a guest. Commands inherit its environment.
type Options struct {
	Root     string       // the workspace's absolute path
	State    string       // a private folder on a disk, for long output and the workspace's index
	Listener net.Listener // the Unix socket where hosts connect; the guest closes it
	Linger   bool         // keep running with no connection

	// Notes are what the provider has to say about this sandbox, for [wire.GuestInfo].
	Notes []string

	// Guarded refuses connections from the sandbox's own processes. Set it if they can reach the Unix socket. The guest
	// then admits only processes outside its PID namespace, and those that an engine started inside it.
	Guarded bool

	// Secret, if set, is what every connection must start with. See [wire.SecretVariable].
	Secret string

	// Hashed says that Secret is not the secret itself but its SHA-256, in hex; the secret has 64 bytes too. A pod
	// needs this, because commands there can read everything that the guest was given.
	Hashed bool

	// CloseParents removes the write permission from the folders above Root. They must be the sandbox's own.
	CloseParents bool

	// PIDs, if not zero, limits the processes and threads. Where the kernel does not enforce the limit, the guest stops
	// the command that exceeds it.
	PIDs int64
}
