// Package providertest is the conformance suite of [sandbox.Provider]. It drives a real guest, and its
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
	"sandbox-mcp/internal/sandbox"
)

const (
	patience = time.Minute
	tick     = 20 * time.Millisecond
)

// A Subject is a provider under test, and what it can do.
type Subject struct {
	// New returns a provider. All that it returns must reach the same environments, as the providers
	// of several processes do. The suite closes them.
	New func(t *testing.T) sandbox.Provider

	Image string // for [sandbox.Spec.Image]

	Isolates   bool // the workspace is at Spec.Root, and the host's files and processes are out of reach
	NoNetwork  bool // the loopback is the only interface
	KeepsFiles bool // the files outlast Stop
	Binds      bool // it honours Spec.Bind; with Isolates, also ReadOnly
	Limits     bool // it enforces Spec.Resources here

	// MountsTwice says that /workspace is a second mount of the workspace, where no link can be made.
	MountsTwice bool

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
		{"Cancelled", true, cancelled},
		{"Recovery", true, recovery},
		{"ConcurrentConnects", true, concurrentConnects},
		{"Streams", true, streams},
		{"Pause", true, pause},
		{"Bind", true, bind},
		{"HostBacked", true, hostBacked},
		{"Isolation", subject.Isolates, isolation},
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

func (s Subject) open(t *testing.T) sandbox.Provider {
	provider := s.New(t)
	t.Cleanup(func() { assert.NoError(t, provider.Close()) })
	return provider
}

type fixture struct {
	Subject
	provider sandbox.Provider
}

func (f fixture) spec() sandbox.Spec {
	return sandbox.Spec{ID: NewID(), Image: f.Image, Root: "/home/some one/project", Linger: true}
}

// NewID returns a fresh key.
func NewID() string {
	var key [16]byte
	_, _ = rand.Read(key[:])
	return hex.EncodeToString(key[:])
}

// Create makes an environment that is destroyed when the test ends.
func Create(tb testing.TB, provider sandbox.Provider, spec sandbox.Spec) {
	tb.Helper()
	require.NoError(tb, provider.Create(tb.Context(), spec))
	tb.Cleanup(func() { assert.NoError(tb, provider.Destroy(context.Background(), spec.ID)) })
}

// A Box is a connection to a guest. Its methods fail the test if the guest does not answer.
type Box struct {
	*wire.Session
	tb testing.TB
}

// Connect opens a connection that is closed when the test ends.
func Connect(tb testing.TB, provider sandbox.Provider, spec sandbox.Spec) Box {
	tb.Helper()
	session, err := connect(tb.Context(), provider, spec)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = session.Close() })
	return Box{Session: session, tb: tb}
}

// connect ends its context on return, so every case also shows that a stream outlives that.
func connect(ctx context.Context, provider sandbox.Provider, spec sandbox.Spec) (*wire.Session, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	stream, err := provider.Connect(ctx, spec)
	if err != nil {
		return nil, err
	}
	return wire.Connect(ctx, stream)
}

// Start is [Create] and then [Connect].
func Start(tb testing.TB, provider sandbox.Provider, spec sandbox.Spec) Box {
	tb.Helper()
	Create(tb, provider, spec)
	return Connect(tb, provider, spec)
}

// Try runs a command, which may fail.
func (b Box) Try(command string) wire.Result {
	b.tb.Helper()
	result, err := wire.Exec.Call(b.tb.Context(), b.Session, wire.ExecRequest{Command: command, Timeout: 3 * patience})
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
	case <-time.After(patience):
		require.Fail(b.tb, "the connection outlived its environment")
	}
}

// find returns an environment with an empty ID if there is none.
func find(t require.TestingT, provider sandbox.Provider, id string) sandbox.Environment {
	all, err := provider.List(context.Background())
	require.NoError(t, err)
	for _, environment := range all {
		if environment.ID == id {
			return environment
		}
	}
	return sandbox.Environment{}
}
