package sandbox_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/sandboxtest"
	"sandbox-mcp/internal/support/errs"
)

type countingLists struct {
	provider.Provider
	lists atomic.Int32
}

func (p *countingLists) List(ctx context.Context) ([]provider.Environment, error) {
	p.lists.Add(1)
	return p.Provider.List(ctx)
}

func TestAPollerSparesTheEngineOfWhatIsGone(t *testing.T) {
	t.Parallel()
	site, ref := sandboxtest.New(t, ""), sandbox.Ref{Name: "watched"}
	m, cfg, engine := site.Manager(sandbox.Options{}), site.Config("provider: native"), &countingLists{Provider: site.Native}
	poller := site.Manager(sandbox.Options{Providers: site.NativeAs(engine)}).Reader.Poller(ref)
	running := func() bool {
		running, err := poller.Running(t.Context(), cfg)
		require.NoError(t, err)
		return running
	}
	conn, err := m.Ensure(t.Context(), cfg, ref)
	require.NoError(t, err)
	_, err = m.Stop(t.Context(), cfg, ref)
	require.NoError(t, err)
	assert.False(t, running())

	require.NoError(t, site.Native.Destroy(t.Context(), conn.Key))
	assert.False(t, running())
	before := engine.lists.Load()
	assert.False(t, running())
	assert.Equal(t, before, engine.lists.Load())

	_, err = m.Open(t.Context(), cfg, ref)
	require.NoError(t, err)
	assert.True(t, running())
	_, err = m.Destroy(t.Context(), cfg, ref)
	require.NoError(t, err)
	_, err = poller.Running(t.Context(), cfg)
	require.ErrorIs(t, err, errs.NotFound)
}
