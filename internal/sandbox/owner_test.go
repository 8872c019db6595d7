package sandbox_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/sandboxtest"
	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/store/record"
)

// A namedStore has the identity that a test gives it. It is not embedded, so it shares the native engine.
type namedStore struct {
	*store.Store
	identity atomic.Pointer[record.Identity]
}

func (s *namedStore) Identity(context.Context) (record.Identity, error) {
	return *s.identity.Load(), nil
}

func managerOf(t *testing.T, site *sandboxtest.Site, id string) (*sandbox.Manager, *namedStore) {
	t.Helper()
	s := &namedStore{Store: site.Store(t.TempDir())}
	s.identity.Store(&record.Identity{ID: id})
	return site.Manager(sandbox.Options{Store: s}), s
}

// With no id, a store makes the keys and labels that format 1 made.
func TestAnEnvironmentThatNamesNoStoreBelongsToItsRecord(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	cfg := site.Config("lifecycle: {policy: persistent}")
	m, s := managerOf(t, site, "")
	old := ensure(t, m, cfg)
	sh(t, old, "echo kept | tee work > /tmp/outside")
	s.identity.Store(&record.Identity{ID: "upgraded"})
	upgraded := site.Manager(sandbox.Options{Store: s})

	other, _ := managerOf(t, site, "other")
	infos, notes, err := other.Reader.List(t.Context(), cfg, sandbox.Filter{})
	require.NoError(t, err)
	assert.Empty(t, infos)
	require.Len(t, notes, 1)
	assert.Contains(t, notes[0], "adopt --store unnamed")

	_, notes, err = upgraded.Reader.List(t.Context(), cfg, sandbox.Filter{})
	require.NoError(t, err)
	assert.Empty(t, notes)
	key, err := upgraded.Key(t.Context(), cfg, first, sandbox.Choices{})
	require.NoError(t, err)
	assert.Equal(t, old.Key, key)
	assert.Equal(t, "kept", sh(t, ensure(t, upgraded, cfg), "cat /tmp/outside"))

	names, _, err := other.AdoptStore(t.Context(), cfg, "unnamed", false)
	require.NoError(t, err)
	assert.Equal(t, []string{"default"}, names)
	adopted := ensure(t, other, cfg)
	assert.NotEqual(t, old.Key, adopted.Key)
	assert.Equal(t, "kept", sh(t, adopted, "cat work"))
}

func TestAStoreThatTurnsOutToBeACopyLetsGoOfItsConnections(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	cfg := site.Config("lifecycle: {policy: persistent}")
	m, s := managerOf(t, site, "original")
	original := ensure(t, m, cfg)
	sh(t, original, "touch /tmp/outside")

	s.identity.Store(&record.Identity{ID: "copy", Earlier: []string{"original"}, Copy: true})
	sh(t, ensure(t, m, cfg), "test ! -e /tmp/outside")
	_, err := m.Destroy(t.Context(), cfg, first)
	require.NoError(t, err)
	left, err := site.Native.List(t.Context())
	require.NoError(t, err)
	require.Len(t, left, 1)
	assert.Equal(t, original.Key, left[0].ID)
	assert.True(t, left[0].Running)
}
