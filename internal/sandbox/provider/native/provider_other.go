//go:build !linux

package native

import (
	"context"
	"io"
	"runtime"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/support/errs"
)

// A Provider is a [sandbox.Provider] and [sandbox.HostBacked]. On this system it has no environments.
type Provider struct{}

// New returns a provider that is unavailable.
func New(Options) *Provider { return &Provider{} }

func unavailable() error {
	return errs.Unavailable.Errorf("the native provider needs Linux namespaces, and this is %s; "+
		"start Docker Desktop, Colima or Podman, and use the provider docker", runtime.GOOS)
}

// Check implements [sandbox.Provider].
func (*Provider) Check(context.Context) error { return unavailable() }

// Create implements [sandbox.Provider].
func (*Provider) Create(context.Context, sandbox.Spec) error { return unavailable() }

// Connect implements [sandbox.Provider].
func (*Provider) Connect(context.Context, sandbox.Spec) (io.ReadWriteCloser, error) {
	return nil, unavailable()
}

// Stop implements [sandbox.Provider].
func (*Provider) Stop(context.Context, string) error { return nil }

// Destroy implements [sandbox.Provider].
func (*Provider) Destroy(context.Context, string) error { return nil }

// List implements [sandbox.Provider].
func (*Provider) List(context.Context) ([]sandbox.Environment, error) { return nil, nil }

// Close implements [sandbox.Provider].
func (*Provider) Close() error { return nil }

// Folders implements [sandbox.HostBacked].
func (*Provider) Folders(string) (workspace, state string) { return "", "" }

// Inspect fails on this system.
func (*Provider) Inspect(context.Context, string, sandbox.Resources) (Inspection, error) {
	return Inspection{}, unavailable()
}

// Init fails on this system.
func Init([]string) int { return 1 }
