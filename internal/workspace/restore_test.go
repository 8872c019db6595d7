package workspace_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
)

// writingMeanwhile acts whenever the state before a restore is saved, which is between its scan and its edit.
type writingMeanwhile struct {
	checkpoint.Store
	act func()
}

func (m writingMeanwhile) Append(ctx context.Context, c checkpoint.Checkpoint, head string, lease checkpoint.Lease, batch checkpoint.Batch) error {
	if c.Reason != checkpoint.Restore {
		m.act()
	}
	return m.Store.Append(ctx, c, head, lease, batch)
}

func TestWhatIsWrittenDuringARestoreIsSavedOrNamed(t *testing.T) {
	t.Parallel()
	for _, writes := range []int{1, 100} {
		w := newWorld(t, map[string]string{"a": "start", "b": "start"})
		b := w.box("default", nil)
		good := b.write("a", "good").Head
		written := 0
		write := func() {
			if written <= writes {
				written++
				_, err := wire.Exec.Call(t.Context(), b.session, wire.ExecRequest{Command: fmt.Sprintf("printf %d >a; printf bad >b", written)})
				require.NoError(t, err)
			}
		}
		write()
		history := w.history("default")
		history.Store = writingMeanwhile{w.checkpoints, write}
		b.reopen(history)
		restored := b.restore(good)
		assert.Equal(t, []string{"good", "start"}, []string{b.get("a"), b.get("b")})
		if writes > 1 {
			assert.Contains(t, restored.Notice, "kept writing")
			continue
		}
		assert.Empty(t, restored.Notice)
		b.restore(restored.Undo)
		assert.Equal(t, "2", b.get("a"))
	}
}
