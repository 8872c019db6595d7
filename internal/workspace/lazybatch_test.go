package workspace_test

import (
	"crypto/rand"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

func (w *world) isStored(content string) bool {
	return w.checkpoints.CheckBlob(w.Context(), tree.Sum([]byte(content))) == nil
}

func TestTheUsersFilesAreStoredOnlyWhenPulledOrAppliedOver(t *testing.T) {
	for name, newProject := range map[string]func(*testing.T, map[string]string) *world{"folder": newWorld, "repository": newRepository} {
		t.Run(name, func(t *testing.T) {
			w := newProject(t, map[string]string{"both": "1\n2\n3\n4\n5\n", "dir/theirs": "0"})
			b := w.box("default", nil)
			b.write("both", "agent\n2\n3\n4\n5\n")
			var theirs string
			const merged = "1\n2\n3\n4\nuser\n"
			w.put("both", merged)
			for range 2 {
				theirs = rand.Text()
				w.put("dir/theirs", theirs)
				assert.Contains(t, b.prepare(), "a pull brings")
				assert.Equal(t, "m:both", b.diff(workspace.DiffRequest{}))
				assert.False(t, w.isStored(theirs))
				assert.False(t, w.isStored(merged))
			}

			b.apply()
			assert.Equal(t, "agent\n2\n3\n4\nuser\n", w.get("both"))
			assert.True(t, w.isStored(merged), "an undo needs it")
			assert.False(t, w.isStored(theirs))

			b.prepare()
			assert.Equal(t, theirs, b.get("dir/theirs"))
			report, err := w.store.Verify(t.Context())
			require.NoError(t, err)
			assert.Empty(t, report.Damage)
		})
	}
}

func TestOnlyASaveOfAFileThatAnApplyNeedsStopsIt(t *testing.T) {
	w := newWorld(t, map[string]string{"a": "0"})
	b := w.box("default", nil)
	b.write("a", "agent")
	w.put("b", "user")
	pending, err := b.PlanApply(t.Context(), workspace.ApplyRequest{})
	require.NoError(t, err)
	w.put("b", "user, again") // The apply does not need this one.
	w.put("a", "saved")
	_, err = pending.Write(t.Context(), workspace.Cause{})
	pending.Close()
	require.ErrorIs(t, err, errs.Conflict)
	assert.Equal(t, "saved", w.get("a"))

	w.put("a", "0")
	pending, err = b.PlanApply(t.Context(), workspace.ApplyRequest{})
	require.NoError(t, err)
	defer pending.Close()
	w.put("b", "user, once more")
	_, err = pending.Write(t.Context(), workspace.Cause{})
	require.NoError(t, err)
	assert.Equal(t, "agent", w.get("a"))
}
