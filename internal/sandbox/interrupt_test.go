package sandbox

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/store/record"
)

func TestAskingAboutAHaltIsNotOne(t *testing.T) {
	t.Parallel()
	opened, err := store.Open(t.Context(), store.Options{Dir: t.TempDir()})
	require.NoError(t, err)
	defer opened.Close()
	m, id := &Manager{options: Options{Store: opened}}, identity{Scope: "project", Name: "default"}

	var (
		askers   sync.WaitGroup
		mistaken atomic.Int32
	)
	for range 4 {
		askers.Go(func() {
			for range 200 {
				if m.haltWanted(t.Context(), id) {
					mistaken.Add(1)
				}
			}
		})
	}
	askers.Wait()
	assert.Zero(t, mistaken.Load())

	unlock, err := opened.Records().Lock(t.Context(), id.haltLock(), record.Shared)
	require.NoError(t, err)
	defer unlock()
	assert.True(t, m.haltWanted(t.Context(), id))
}
