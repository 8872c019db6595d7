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

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/onhost"
)

// InitCommand is the subcommand that must lead to [Init].
const InitCommand = "local-init"

// stopGrace is how long the guest has to end its commands.
const stopGrace = 5 * time.Second

// Kind is the local provider. Auto never chooses it.
var Kind = provider.Kind{
	Name:       config.ProviderLocal,
	Properties: provider.Properties{Unisolated: true, OnHost: true},
	Open: func(_ provider.Engine, host provider.Host) (provider.Provider, error) {
		return New(Options{StateDir: host.StateDir, Binary: host.Binary}), nil
	},
}

// Options configure a [Provider].
type Options struct {
	StateDir string   // environments live in its subfolder "local"
	Binary   string   // the sandbox-mcp to run as the guest; by default this program
	Environ  []string // the user's environment, of which little is passed on; by default this process's
}

// A Provider is a [provider.Provider].
type Provider struct{ *onhost.Environments }

// New returns a provider. It touches nothing until it is used.
func New(options Options) *Provider {
	return &Provider{onhost.New(filepath.Join(options.StateDir, "local"), driver{options})}
}

// Check implements [provider.Provider]. This provider needs nothing.
func (*Provider) Check(context.Context, provider.Spec) error { return nil }

type driver struct{ Options }

// settings are what the guest's process is told.
type settings struct {
	Root, State string
	Linger      bool
	Notes       []string
}

func (driver) Prepare(onhost.Folder, provider.Spec) error { return nil }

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

func (driver) Settings(folder onhost.Folder, spec provider.Spec, _ int) (any, []*os.File, error) {
	root, err := filepath.EvalSymlinks(cmp.Or(spec.Bind, folder.Workspace()))
	return settings{Root: root, State: folder.State(), Linger: spec.Linger, Notes: notes(spec)}, nil, err
}

// notes names each thing that the spec asks for and this provider cannot give.
func notes(spec provider.Spec) []string {
	notes := []string{"no isolation: commands have your rights, files and network"}
	if spec.Resources != (provider.Resources{}) {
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

// Init is the process that a [Provider] starts. It becomes the guest, and returns the exit code.
func Init() int { return onhost.Exit(serve()) }

func serve() error {
	var s settings
	if _, err := onhost.Inherit(&s); err != nil {
		return err
	}
	listener, err := onhost.Ready()
	if err != nil {
		return err
	}
	return guest.Run(guest.Options{Root: s.Root, State: s.State, Listener: listener, Linger: s.Linger, Notes: s.Notes})
}
