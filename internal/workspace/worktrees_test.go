package workspace_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv/gittest"
)

func TestAWorktreeElsewhereCountsOnceItHasChanges(t *testing.T) {
	b := newRepository(t, map[string]string{"a": "0\n"}).box("default", nil)
	side := filepath.Join(t.TempDir(), "side")
	gittest.Sh(t, b.dir, "git worktree add -q --detach "+side)
	assert.False(t, b.hasWork())

	gittest.Sh(t, side, "echo 1 >new")
	work, err := b.Unapplied(t.Context())
	require.NoError(t, err)
	assert.True(t, work.Any())
	require.Len(t, work.Worktrees, 1)
	assert.Equal(t, "side", filepath.Base(work.Worktrees[0]))
}
