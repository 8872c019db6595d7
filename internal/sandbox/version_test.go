package sandbox_test

import (
	"context"
	"io"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/sandboxtest"
)

// An outdated provider has guests that greet as those of protocol 1 did, until one is stopped.
type outdated struct {
	provider.Provider
	likePods bool
	stopped  atomic.Bool
}

type oldGreeting struct{ io.Reader }

func (oldGreeting) Write(p []byte) (int, error) { return len(p), nil }
func (oldGreeting) Close() error                { return nil }

func (*outdated) Close() error { return nil }

func (o *outdated) Connect(ctx context.Context, spec provider.Spec) (io.ReadWriteCloser, error) {
	if o.stopped.Load() || spec.Salvage {
		return o.Provider.Connect(ctx, spec)
	}
	return oldGreeting{strings.NewReader("sandbox-mcp wire 1\n")}, nil
}

func (o *outdated) Stop(ctx context.Context, id string) error {
	o.stopped.Store(true)
	if o.likePods {
		return o.Destroy(ctx, id)
	}
	return o.Provider.Stop(ctx, id)
}

func TestASandboxOfAnEarlierVersionLosesNoFile(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ likePods, idle bool }{"container": {}, "pod": {likePods: true}, "idle pod": {true, true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			site := sandboxtest.New(t, "")
			cfg := site.Config("lifecycle: {policy: longrunning, idle_timeout: 1h}")
			old := site.Manager(sandbox.Options{})
			sh(t, ensure(t, old, cfg), "echo in no checkpoint | tee work > ~/note")

			engine := &outdated{Provider: site.Native, likePods: c.likePods}
			kinds := site.NativeAs(engine)
			kinds[0].Properties.StopLosesFiles = c.likePods
			server := site.Manager(sandbox.Options{Providers: kinds, Shared: true})
			_, err := server.Ensure(t.Context(), cfg, first)
			require.ErrorIs(t, err, wire.ErrVersion, "a process of that version still uses it")
			require.NoError(t, old.Close())
			_, err = site.Manager(sandbox.Options{Providers: kinds}).Ensure(t.Context(), cfg, first)
			require.ErrorContains(t, err, "sandbox-mcp stop", "a person decides when their processes end")

			if c.idle {
				site.Advance(2 * time.Hour)
				cleaned, err := server.Cleaner.CleanUp(t.Context(), cfg, sandbox.CleanUpOptions{Timer: true})
				require.NoError(t, err)
				require.Len(t, cleaned.Stopped, 1, cleaned.Notes)
			}
			conn := ensure(t, server, cfg)
			assert.Equal(t, !c.idle, strings.Contains(strings.Join(conn.Notices(), " "), "version changed"))
			assert.Equal(t, "in no checkpoint\nin no checkpoint", sh(t, conn, "cat work ~/note"))
		})
	}
}
