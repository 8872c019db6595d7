package workspace_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/gittest"
)

func (b *box) hasWork() bool {
	b.t.Helper()
	work, err := b.Unapplied(b.t.Context())
	require.NoError(b.t, err)
	return work.Any()
}

func (b *box) applyToBranch(paths ...string) workspace.Applied {
	b.t.Helper()
	applied, err := b.Apply(b.t.Context(), workspace.ApplyRequest{Branch: "agent", Paths: paths}, workspace.Cause{})
	require.NoError(b.t, err)
	if len(applied.Branches) > 0 {
		applied.Changed = applied.Branches[0].Changed
	}
	return applied
}

func TestUndoAfterAMergeWasPulledLeavesTheWorkUnapplied(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{"a": "1\n2\n3\n4\n5\n"})
	b := w.box("default", nil)
	b.write("a", "agent\n2\n3\n4\n5\n")
	w.put("a", "1\n2\n3\n4\nuser\n")
	b.apply()
	require.Contains(t, b.prepare(), "1 file pulled")

	_, err := w.project.UndoApply(t.Context(), w.checkpoints, w.rules, workspace.UndoRequest{})
	require.NoError(t, err)
	b.prepare()
	assert.Equal(t, "1\n2\n3\n4\nuser\n", w.get("a"))
	assert.Equal(t, "agent\n2\n3\n4\nuser\n", b.get("a"))
	b.apply()
	assert.Equal(t, b.get("a"), w.get("a"))
}

func TestWorkThatTheProjectHasIsNotUnapplied(t *testing.T) {
	gittest.Isolate(t)
	w := newWorld(t, map[string]string{"a": "1\n"})
	gittest.Sh(t, w.dir, "git init -qb main; git add -A; git commit -qm start")
	b := w.box("default", nil)
	gittest.Sh(t, b.dir, "echo 2 >> a; git commit -qam two")
	b.write("loose", "1")
	b.applyToBranch("a")
	gittest.Sh(t, w.dir, "git merge -q agent")
	assert.True(t, b.hasWork(), "one file is still only in the sandbox")

	w.put("loose", "1")
	w.put("later", "1")
	assert.False(t, b.hasWork())
	b.prepare()
	assert.Equal(t, "1", b.get("later"))
}

func TestWorkOnABranchIsNotUnapplied(t *testing.T) {
	testenv.Slow(t)
	gittest.Isolate(t)
	w := newWorld(t, map[string]string{"a": "1\n", "inner/b": "1\n"})
	gittest.Sh(t, w.dir, "git init -qb main; git add a; git commit -qm start; cd inner; git init -qb main; git add b; git commit -qm start")
	b := w.box("default", nil)
	gittest.Sh(t, b.dir, "echo 2 >> a; git commit -qam two; echo 3 > loose; mkdir -p x/.GIT; echo 4 > x/.GIT/config")
	assert.Empty(t, b.applyToBranch().Notes)
	assert.False(t, b.hasWork())

	gittest.Sh(t, w.dir, "git branch -qD agent")
	assert.True(t, b.hasWork(), "the branch is gone")
	b.applyToBranch()
	b.write("loose", "newer")
	assert.True(t, b.hasWork(), "a file changed since")

	gittest.Sh(t, b.dir, "echo 5 >> a; git stash -qm aside")
	assert.Contains(t, b.applyToBranch().Notes[0], "aside")
	assert.True(t, b.hasWork(), "a stash stayed behind")

	gittest.Sh(t, b.dir, "git stash drop -q; cd inner; echo 2 >> b; git stash -q")
	b.applyToBranch()
	assert.True(t, b.hasWork(), "a stash of another repository stayed behind")
}
