package sandbox

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/store"
)

func TestAskingAboutAnInterruptIsNotOne(t *testing.T) {
	t.Parallel()
	opened, err := store.Open(t.Context(), store.Options{Dir: t.TempDir()})
	require.NoError(t, err)
	defer opened.Close()
	rs, id := records{store: opened}, identity{Scope: "project", Name: "default"}

	var (
		askers   sync.WaitGroup
		mistaken atomic.Int32
	)
	for range 4 {
		askers.Go(func() {
			for range 200 {
				if rs.interruptWanted(t.Context(), id) {
					mistaken.Add(1)
				}
			}
		})
	}
	askers.Wait()
	assert.Zero(t, mistaken.Load())

	unlock, err := rs.share(t.Context(), interruptLock, id)
	require.NoError(t, err)
	defer unlock()
	assert.True(t, rs.interruptWanted(t.Context(), id))
}
