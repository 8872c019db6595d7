// Package local runs sandboxes with no isolation at all: commands work in a copy of the project, with
// all the user's rights, files and network. Checkpoints and the policy work as on any provider.
//
// The workspace cannot appear at another path, so the guest reports where it really is.
package local

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider/onhost"
)

// InitCommand is the subcommand that must lead to [Init].
const InitCommand = "local-init"

// stopGrace is how long the guest has to end its commands.
const stopGrace = 5 * time.Second

// Options configure a [Provider].
type Options struct {
	StateDir string   // environments live in its subfolder "local"
	Binary   string   // the sandbox-mcp to run as the guest; by default this program
	Environ  []string // the user's environment, of which little is passed on; by default this process's
}

// A Provider is a [sandbox.Provider] and [sandbox.HostBacked].
type Provider struct{ *onhost.Environments }

// New returns a provider. It touches nothing until it is used.
func New(options Options) *Provider {
	return &Provider{onhost.New(filepath.Join(options.StateDir, "local"), driver{options})}
}

// Check implements [sandbox.Provider]. This provider needs nothing.
func (*Provider) Check(context.Context) error { return nil }

type driver struct{ Options }

// settings are what the guest's process is told.
type settings struct {
	Root, State string
	Linger      bool
	Notes       []string
}

func (driver) Prepare(onhost.Folder, sandbox.Spec) error { return nil }

func (d driver) Command() (*exec.Cmd, error) {
	host := onhost.ParseVariables(d.Environ)
	variables := host.Harmless()
	if temp := host["TMPDIR"]; temp != "" {
		variables["TMPDIR"] = temp
	}
	cmd, err := onhost.Command(d.Binary, InitCommand, variables.Environ())
	if err == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	}
	return cmd, err
}

func (driver) Settings(folder onhost.Folder, spec sandbox.Spec, _ int) (any, []*os.File, error) {
	root, err := filepath.EvalSymlinks(cmp.Or(spec.Bind, folder.Workspace()))
	return settings{Root: root, State: folder.State(), Linger: spec.Linger, Notes: notes(spec)}, nil, err
}

// notes names each thing that the spec asks for and this provider cannot give.
func notes(spec sandbox.Spec) []string {
	notes := []string{"no isolation: commands have your rights, files and network"}
	if spec.Resources != (sandbox.Resources{}) {
		notes = append(notes, "resource limits are not in force")
	}
	if len(spec.ReadOnly)+len(spec.Mounts) > 0 {
		notes = append(notes, "no path is read-only")
	}
	return notes
}

// End asks first, because only the guest knows which processes are the sandbox's.
func (driver) End(ctx context.Context, guest *onhost.Process) error {
	grace, cancel := context.WithTimeout(ctx, stopGrace)
	defer cancel()
	if err := guest.End(grace, syscall.SIGTERM); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return guest.End(ctx, syscall.SIGKILL)
}

func (driver) Release(onhost.Folder) {}
