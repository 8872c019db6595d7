//go:build !linux

package native

import (
	"context"
	"io"
	"runtime"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

// A Provider is a [provider.Provider]. On this system it has no environments.
type Provider struct{ provider.Defaults }

// New returns a provider that is unavailable.
func New(Options) *Provider { return &Provider{} }

func unavailable() error {
	return errs.Unavailable.Errorf("the native provider needs Linux namespaces, and this is %s; "+
		"start Docker Desktop, OrbStack, Colima or Podman, and use the provider docker", runtime.GOOS)
}

// Check implements [provider.Provider].
func (*Provider) Check(context.Context, provider.Spec) error { return unavailable() }

// Create implements [provider.Provider].
func (*Provider) Create(context.Context, provider.Spec) error { return unavailable() }

// Connect implements [provider.Provider].
func (*Provider) Connect(context.Context, provider.Spec) (io.ReadWriteCloser, error) {
	return nil, unavailable()
}

// Stop implements [provider.Provider].
func (*Provider) Stop(context.Context, string) error { return nil }

// Destroy implements [provider.Provider].
func (*Provider) Destroy(context.Context, string) error { return nil }

// List implements [provider.Provider].
func (*Provider) List(context.Context) ([]provider.Environment, error) { return nil, nil }

// Close implements [provider.Provider].
func (*Provider) Close() error { return nil }

// Inspect fails on this system.
func (*Provider) Inspect(context.Context, string, provider.Resources) (Inspection, error) {
	return Inspection{}, unavailable()
}

// Init fails on this system.
func Init([]string) int { return 1 }
