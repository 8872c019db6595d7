// Package strategytest is the conformance suite for strategies over a folder of files.
package strategytest

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/strategy"
	"sandbox-mcp/test/testenv/gittest"
)

// Run holds a strategy to the contract. New is given a git repository as the resource. A strategy whose
// folder is the resource itself isolates nothing, and must refuse to commit.
func Run(t *testing.T, newStrategy func(t *testing.T, project string) strategy.Strategy) {
	gittest.Isolate(t)
	for name, check := range map[string]func(*view){
		"reference": (*view).reference, "write and diff": (*view).writeAndDiff, "commit": (*view).commit,
		"rollback": (*view).rollback, "checkpoints": (*view).checkpoints, "cleanup": (*view).cleanup,
	} {
		t.Run(name, func(t *testing.T) {
			project, err := filepath.EvalSymlinks(t.TempDir())
			require.NoError(t, err)
			v := &view{T: t, project: project}
			gittest.Sh(t, project, "echo old > a; git init -q; git add a; git commit -qm start")
			v.s = newStrategy(t, project)
			v.ref, err = v.s.Create(t.Context(), strategy.CreateRequest{SandboxID: "0123abcd", PlanID: "plan", Resource: project})
			require.NoError(t, err)
			check(v)
			require.NoError(t, v.s.Cleanup(t.Context(), v.ref))
		})
	}
}

type view struct {
	*testing.T
	s       strategy.Strategy
	ref     strategy.Ref
	project string
}

func (v *view) isolates() bool { return v.ref.Folder() != v.project }

func (v *view) write(path, content string) tree.Change {
	change, err := v.s.Write(v.Context(), v.ref, path, []byte(content))
	require.NoError(v, err)
	return change
}

func (v *view) read(path string) string {
	content, err := v.s.Read(v.Context(), v.ref, path)
	require.NoError(v, err)
	return string(content)
}

func (v *view) changes() []tree.Change {
	diff, err := v.s.Diff(v.Context(), v.ref)
	require.NoError(v, err)
	assert.Equal(v, v.ref.SandboxID(), diff.SandboxID)
	return diff.Entries
}

func (v *view) missing(path string) {
	_, err := v.s.Read(v.Context(), v.ref, path)
	require.ErrorIs(v, err, errs.NotFound)
}

func (v *view) reference() {
	assert.NotEmpty(v, v.ref.SandboxID())
	assert.Equal(v, "plan", v.ref.PlanID())
	before := len(v.ref.Metadata())
	clear(v.ref.Metadata())
	assert.Len(v, v.ref.Metadata(), before)
	assert.Empty(v, v.changes())
}

func (v *view) writeAndDiff() {
	want := []tree.Change{{Path: "a", Operation: tree.Modified}, {Path: "dir/b", Operation: tree.Added}}
	assert.Equal(v, want, []tree.Change{v.write("a", "new"), v.write("dir/b", "\x00\xff")})
	assert.Equal(v, want, v.changes())
	assert.Equal(v, "\x00\xff", v.read("dir/b"))
	assert.Equal(v, v.isolates(), foldertest.Get(v, v.project, "a") == "old\n")
	for _, path := range []string{"", "../outside"} {
		_, err := v.s.Write(v.Context(), v.ref, path, nil)
		require.ErrorIs(v, err, errs.InvalidArgument)
	}
}

func (v *view) commit() {
	v.write("a", "new\n")
	foldertest.Put(v, v.project, "mine", "the user's")
	err := v.s.Commit(v.Context(), v.ref)
	if !v.isolates() {
		require.ErrorIs(v, err, errs.InvalidArgument)
		return
	}
	require.NoError(v, err)
	assert.Equal(v, "new\nthe user's", foldertest.Get(v, v.project, "a")+foldertest.Get(v, v.project, "mine"))
	assert.Empty(v, v.changes())

	v.write("a", "again\n")
	v.write("b", "too\n")
	foldertest.Put(v, v.project, "a", "the user's\n")
	require.ErrorIs(v, v.s.Commit(v.Context(), v.ref), errs.Conflict)
	assert.Equal(v, "the user's\n", foldertest.Get(v, v.project, "a"))
	assert.NoFileExists(v, filepath.Join(v.project, "b"))
}

func (v *view) rollback() {
	v.write("a", "new")
	v.write("b", "new")
	require.NoError(v, v.s.Rollback(v.Context(), v.ref))
	assert.Equal(v, "old\n", v.read("a"))
	v.missing("b")
	assert.Empty(v, v.changes())
}

func (v *view) checkpoints() {
	v.write("a", "saved")
	require.NoError(v, v.s.Checkpoint(v.Context(), v.ref, "one"))
	v.write("a", "later")
	v.write("b", "later")
	require.ErrorIs(v, v.s.RestoreCheckpoint(v.Context(), v.ref, "unknown"), errs.NotFound)
	assert.Equal(v, "later", v.read("a"))
	require.NoError(v, v.s.RestoreCheckpoint(v.Context(), v.ref, "one"))
	assert.Equal(v, "saved", v.read("a"))
	v.missing("b")
}

func (v *view) cleanup() {
	v.write("b", "new")
	require.NoError(v, v.s.Cleanup(v.Context(), v.ref))
	v.missing("a")
	_, err := v.s.Diff(v.Context(), v.ref)
	require.ErrorIs(v, err, errs.NotFound)
	assert.Equal(v, "old\n", foldertest.Get(v, v.project, "a"))
}
