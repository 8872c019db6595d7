package sandbox_test

import (
	"context"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/sandboxtest"
	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/test/testenv"
)

// A memoryWatcher notes whether memory is held while a guest is read.
type memoryWatcher struct {
	provider.Provider
	memory *budget.Memory
	held   atomic.Bool
}

func (w *memoryWatcher) Connect(ctx context.Context, spec provider.Spec) (io.ReadWriteCloser, error) {
	stream, err := w.Provider.Connect(ctx, spec)
	return watchedStream{stream, w}, err
}

type watchedStream struct {
	io.ReadWriteCloser
	watcher *memoryWatcher
}

func (s watchedStream) Read(p []byte) (int, error) {
	if s.watcher.memory.Held() > 0 {
		s.watcher.held.Store(true)
	}
	return s.ReadWriteCloser.Read(p)
}

func TestWorkThatNoCallAsksForTakesMemory(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	for _, c := range []struct {
		file  string
		drain bool
	}{{"large", true}, {"large", false}, {"~/large", false}} {
		site := sandboxtest.New(t, "")
		watcher := &memoryWatcher{Provider: site.Native, memory: budget.NewMemory(640 << 20)}
		m, cfg := site.Manager(sandbox.Options{Shared: true, Memory: watcher.memory, Providers: site.NativeAs(watcher)}), site.Config("")
		sh(t, ensure(t, m, cfg), "head -c 8000000 /dev/urandom >"+c.file)
		if c.drain {
			require.NoError(t, m.Finish(t.Context(), sandbox.Ending{}, cfg))
		} else {
			site.Advance(48 * time.Hour)
			cleaned, err := m.Cleaner.CleanUp(t.Context(), cfg, sandbox.CleanUpOptions{Timer: true})
			require.NoError(t, err)
			require.Len(t, cleaned.Removed, 1)
		}
		assert.True(t, watcher.held.Load(), "%+v", c)
		assert.Zero(t, watcher.memory.Held())
	}
}
