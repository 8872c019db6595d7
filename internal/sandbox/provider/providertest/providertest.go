// Package providertest is the conformance suite of [provider.Provider]. It drives a real guest, and its
// commands need only what busybox has.
package providertest

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
)

const (
	timeout = time.Minute
	tick    = 20 * time.Millisecond
)

// A Subject is a provider under test, and what it can do.
type Subject struct {
	// New returns a provider. All that it returns must reach the same environments, as the providers
	// of several processes do. The suite closes them.
	New func(t *testing.T) provider.Provider

	// Properties are those of its [provider.Kind]. The suite holds it to them.
	provider.Properties

	Image string // for [provider.Spec.Image]

	NoNetwork bool // the loopback is the only interface
	Binds     bool // it honours Spec.Bind; if it isolates, also ReadOnly
	MayMove   bool // its address may lead to another engine for a while, as that of any remote one may
	Limits    bool // it enforces Spec.Resources here

	// MountsTwice says that /workspace is a second mount of the workspace, where no link can be made.
	MountsTwice bool

	// LeaveIdle, if set, is for an engine whose environments count as running until it stops their machines. It lets
	// enough time pass for the first of two environments to be stopped.
	LeaveIdle func(t *testing.T, brief, lingering string)

	// Serial runs one case at a time, for an engine that has room for few environments.
	Serial bool
}

// Run runs the suite.
func Run(t *testing.T, subject Subject) {
	for _, c := range []struct {
		name   string
		needed bool
		run    func(*testing.T, fixture)
	}{
		{"EndsWithoutConnections", true, endsWithoutConnections},
		{"Life", true, life},
		{"Missing", true, missing},
		{"Superseded", subject.Remote || subject.MayMove, superseded},
		{"Cancelled", true, cancelled},
		{"Recovery", true, recovery},
		{"ConcurrentConnects", true, concurrentConnects},
		{"Streams", true, streams},
		{"Pause", true, pause},
		{"Bind", true, bind},
		{"OnHost", subject.OnHost, onHost},
		{"Isolation", !subject.Unisolated, isolation},
		{"Limits", subject.Limits, limits},
	} {
		if !c.needed {
			continue
		}
		t.Run(c.name, func(t *testing.T) {
			if !subject.Serial {
				t.Parallel()
			}
			c.run(t, fixture{Subject: subject, provider: subject.open(t)})
		})
	}
}

func (s Subject) open(t *testing.T) provider.Provider {
	p := s.New(t)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}

type fixture struct {
	Subject
	provider provider.Provider
}

func (f fixture) spec() provider.Spec {
	// The idle timeout bounds what an interrupted run costs at a hosted service.
	return provider.Spec{ID: NewID(), Image: f.Image, Root: "/home/some one/project", Linger: true, IdleTimeout: 30 * time.Minute}
}

// NewID returns a fresh key.
func NewID() string {
	var key [16]byte
	_, _ = rand.Read(key[:])
	return hex.EncodeToString(key[:])
}

// Create makes an environment that is destroyed when the test ends.
func Create(tb testing.TB, p provider.Provider, spec provider.Spec) {
	tb.Helper()
	require.NoError(tb, p.Create(tb.Context(), spec))
	tb.Cleanup(func() { assert.NoError(tb, p.Destroy(context.Background(), spec.ID)) })
}

// A Box is a connection to a guest. Its methods fail the test if the guest does not answer.
type Box struct {
	*wire.Session
	tb testing.TB
}

// Connect opens a connection that is closed when the test ends.
func Connect(tb testing.TB, p provider.Provider, spec provider.Spec) Box {
	tb.Helper()
	session, err := connect(tb.Context(), p, spec)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = session.Close() })
	return Box{Session: session, tb: tb}
}

// connect ends its context on return, so every case also shows that a stream outlives that.
func connect(ctx context.Context, p provider.Provider, spec provider.Spec) (*wire.Session, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	stream, err := p.Connect(ctx, spec)
	if err != nil {
		return nil, err
	}
	return wire.Connect(ctx, stream)
}

// Start is [Create] and then [Connect].
func Start(tb testing.TB, p provider.Provider, spec provider.Spec) Box {
	tb.Helper()
	Create(tb, p, spec)
	return Connect(tb, p, spec)
}

// Try runs a command, which may fail.
func (b Box) Try(command string) wire.Result {
	b.tb.Helper()
	result, err := wire.Exec.Call(b.tb.Context(), b.Session, wire.ExecRequest{Command: command, Timeout: 3 * timeout})
	require.NoError(b.tb, err, command)
	return result
}

// Sh runs a command that must succeed, and returns its standard output.
func (b Box) Sh(command string) string {
	b.tb.Helper()
	result := b.Try(command)
	require.Zero(b.tb, result.ExitCode, "%s\n%s%s", command, result.Stdout, result.Stderr)
	return result.Stdout
}

// Info asks the guest about itself.
func (b Box) Info() wire.GuestInfo {
	b.tb.Helper()
	info, err := wire.Info.Call(b.tb.Context(), b.Session, wire.None{})
	require.NoError(b.tb, err)
	return info
}

func (b Box) awaitLoss() {
	b.tb.Helper()
	select {
	case <-b.Done():
	case <-time.After(timeout):
		require.Fail(b.tb, "the connection outlived its environment")
	}
}

// find returns an environment with an empty ID if there is none.
func find(t require.TestingT, p provider.Provider, id string) provider.Environment {
	all, err := p.List(context.Background())
	require.NoError(t, err)
	for _, environment := range all {
		if environment.ID == id {
			return environment
		}
	}
	return provider.Environment{}
}
