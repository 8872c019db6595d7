// Package native runs sandboxes in Linux user, mount, PID, network, IPC and UTS namespaces. It needs no
// daemon, image or privilege, and is safe as root.
//
// Commands see the system's folders and the user's toolchains read-only, package caches through
// overlays, a private home and /tmp, and the workspace at the project's own path. They see neither the
// real project nor the folders of sandbox-mcp, wherever those lie. They have no capability and cannot
// gain one. Where any of that cannot be had, nothing runs.
package native

import (
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
)

// InitCommand is the subcommand that must lead to [Init].
const InitCommand = "native-init"

// Kind is the native provider.
var Kind = provider.Kind{
	Name:       config.ProviderNative,
	Properties: provider.Properties{Auto: true, OnHost: true, HidesAtStart: true, MinResources: provider.Resources{Memory: provider.MinMemory, PIDs: 32}},
	Open: func(_ provider.Engine, host provider.Host) (provider.Provider, error) {
		return New(Options{StateDir: host.StateDir, Binary: host.Binary}), nil
	},
}

// Options configure a [Provider].
type Options struct {
	StateDir string   // environments live in its subfolder "native"; no command sees any of it
	Binary   string   // the sandbox-mcp to run as the guest; by default this program
	Environ  []string // the user's environment, which locates the toolchains; by default this process's
}

// An Inspection tells what a sandbox would get on this machine.
type Inspection struct {
	Toolchains []string           // shown read-only, beside the system's folders
	Caches     []string           // shown through overlays
	Settings   []string           // generated, with no secret
	Limits     provider.Resources // in force
	Notes      []string           // what is missing
}
