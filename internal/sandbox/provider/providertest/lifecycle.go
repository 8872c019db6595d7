package providertest

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

func life(t *testing.T, f fixture) {
	ctx, spec := t.Context(), f.spec()
	require.NoError(t, f.provider.Check(ctx, provider.Spec{Image: f.Image}))
	box := Start(t, f.provider, spec)
	assert.Empty(t, box.Sh("ls -A"), "a new workspace is empty")
	box.Sh("echo kept > file; sleep 300 >/dev/null 2>&1 &")
	require.ErrorIs(t, f.provider.Create(ctx, spec), errs.Conflict)
	assert.Equal(t, "kept\n", box.Sh("cat file"), "a refused Create changes nothing")
	assert.True(t, find(t, f.provider, spec.ID).Running)
	before := box.Info()

	require.NoError(t, f.provider.Stop(ctx, spec.ID))
	box.awaitLoss()
	assert.False(t, find(t, f.provider, spec.ID).Running)
	require.NoError(t, f.provider.Stop(ctx, spec.ID))
	if !f.StopLosesFiles {
		looking := spec
		looking.NoStart = true
		_, err := f.provider.Connect(ctx, looking)
		require.ErrorIs(t, err, provider.ErrStopped)
		assert.False(t, find(t, f.provider, spec.ID).Running)

		box = Connect(t, f.provider, spec)
		assert.NotEqual(t, before.Instance, box.Info().Instance)
		assert.Zero(t, box.Info().Processes)
		assert.Equal(t, "kept\n", Connect(t, f.provider, looking).Sh("cat file"))
	} else {
		_, err := f.provider.Connect(ctx, spec)
		require.ErrorIs(t, err, errs.NotFound)
		box = Start(t, f.provider, spec)
	}

	box.Sh("mkdir -p a/b/c && touch a/b/c/file && chmod 0 a/b/c a/b && chmod 500 a")
	require.NoError(t, f.provider.Destroy(ctx, spec.ID))
	box.awaitLoss()
	assert.Empty(t, find(t, f.provider, spec.ID).ID)
	_, err := f.provider.Connect(ctx, spec)
	require.ErrorIs(t, err, errs.NotFound)
	assert.Empty(t, Start(t, f.provider, spec).Sh("ls -A"), "a destroyed id starts afresh")
}

func missing(t *testing.T, f fixture) {
	spec := f.spec()
	_, err := f.provider.Connect(t.Context(), spec)
	require.ErrorIs(t, err, errs.NotFound)
	require.NoError(t, f.provider.Stop(t.Context(), spec.ID))
	require.NoError(t, f.provider.Destroy(t.Context(), spec.ID))
	assert.Empty(t, find(t, f.provider, spec.ID).ID)
}

func superseded(t *testing.T, f fixture) {
	spec := f.spec()
	spec.Labels = map[string]string{provider.LabelBuild: "first"}
	Start(t, f.provider, spec)
	spec.Labels = map[string]string{provider.LabelBuild: "second"}
	_, err := f.provider.Connect(t.Context(), spec)
	require.ErrorIs(t, err, errs.NotFound, "the sandbox was rebuilt elsewhere since")
}

func cancelled(t *testing.T, f fixture) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	spec := f.spec()
	require.Error(t, f.provider.Create(ctx, spec))
	assert.Empty(t, find(t, f.provider, spec.ID).ID, "a failed Create leaves nothing")
}

func recovery(t *testing.T, f fixture) {
	spec := f.spec()
	spec.Labels = map[string]string{
		"owner": "Zoë <zoe@example.com>", "a key/with spaces=": "two\nlines, \"quoted\" & 100%", "empty": "", "long": strings.Repeat("x", 1000),
	}
	first := f.New(t)
	require.NoError(t, first.Create(t.Context(), spec))
	t.Cleanup(func() { assert.NoError(t, f.provider.Destroy(context.Background(), spec.ID)) })
	assert.Equal(t, spec.Labels, find(t, f.provider, spec.ID).Labels)
	box := Connect(t, first, spec)
	box.Sh("sleep 300 >/dev/null 2>&1 &")
	instance := box.Info().Instance
	_ = box.Close()
	require.NoError(t, first.Close())

	assert.Equal(t, provider.Environment{ID: spec.ID, Labels: spec.Labels, Running: true}, find(t, f.provider, spec.ID))
	info := Connect(t, f.provider, spec).Info()
	assert.Equal(t, instance, info.Instance, "Close leaves the environments alone")
	assert.Positive(t, info.Processes)
}

func concurrentConnects(t *testing.T, f fixture) {
	spec := f.spec()
	Create(t, f.provider, spec)
	providers := []provider.Provider{f.provider, f.open(t)}
	instances := make([]string, 6)
	var group errgroup.Group
	for i := range instances {
		group.Go(func() error {
			session, err := connect(t.Context(), providers[i%len(providers)], spec)
			if err != nil {
				return err
			}
			defer session.Close()
			info, err := wire.Info.Call(t.Context(), session, wire.None{})
			instances[i] = info.Instance
			return err
		})
	}
	require.NoError(t, group.Wait())
	for _, instance := range instances {
		assert.Equal(t, instances[0], instance, "all reach one guest")
	}
}

func endsWithoutConnections(t *testing.T, f fixture) {
	lingering, brief := f.spec(), f.spec()
	brief.Linger = false
	for _, spec := range []provider.Spec{lingering, brief} {
		box := Start(t, f.provider, spec)
		box.Sh("echo kept > file; sleep 300 >/dev/null 2>&1 &")
		_ = box.Close()
	}
	if f.LeaveIdle != nil {
		f.LeaveIdle(t, brief.ID, lingering.ID)
	}
	require.EventuallyWithT(t, func(c *assert.CollectT) { assert.False(c, find(c, f.provider, brief.ID).Running) }, timeout, 5*tick)
	assert.True(t, find(t, f.provider, lingering.ID).Running)
	if !f.StopLosesFiles {
		box := Connect(t, f.provider, brief)
		assert.Zero(t, box.Info().Processes)
		assert.Equal(t, "kept\n", box.Sh("cat file"))
	}
}
