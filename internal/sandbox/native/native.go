// Package native runs sandboxes in Linux user, mount, PID, network, IPC and UTS namespaces. It needs no
// daemon, image or privilege, and is safe as root.
//
// Commands see the system's folders and the user's toolchains read-only, package caches through
// overlays, a private home and /tmp, and the workspace at the project's own path. They see neither the
// real project nor the folders of sandbox-mcp, wherever those lie. They have no capability and cannot
// gain one. Where any of that cannot be had, nothing runs.
package native

import (
	"context"
	"path/filepath"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/sandbox/onhost"
)

// InitCommand is the subcommand that must lead to [Init].
const InitCommand = "native-init"

// Options configure a [Provider].
type Options struct {
	StateDir string   // environments live in its subfolder "native"; no command sees any of it
	Hidden   []string // more files and folders that no command may see, such as the configuration's
	Binary   string   // the sandbox-mcp to run as the guest; by default this program
	Environ  []string // the user's environment, which locates the toolchains; by default this process's
}

// A Provider is a [sandbox.Provider] and [sandbox.HostBacked].
type Provider struct{ *onhost.Environments }

// New returns a provider. It touches nothing until it is used.
func New(options Options) *Provider {
	return &Provider{onhost.New(filepath.Join(options.StateDir, "native"), nil)}
}

// Check implements [sandbox.Provider].
func (*Provider) Check(context.Context) error {
	return errs.Unavailable.Errorf("this build cannot make namespaces")
}
