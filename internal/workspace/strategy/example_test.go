package strategy

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/gittest"
)

// The example is held to the whole protocol, also the tools that sandbox-mcp itself never calls.
func TestTheWorktreeExample(t *testing.T) {
	testenv.Slow(t)
	binary := filepath.Join(t.TempDir(), "worktree")
	out, err := exec.Command("go", "build", "-o", binary, "../../../examples/worktree").CombinedOutput()
	require.NoError(t, err, "%s", out)
	gittest.Isolate(t)
	for name, check := range map[string]func(*example){
		"reference": (*example).reference, "write and diff": (*example).writeAndDiff, "commit": (*example).commit,
		"rollback": (*example).rollback, "checkpoints": (*example).checkpoints, "cleanup": (*example).cleanup,
	} {
		t.Run(name, func(t *testing.T) {
			project, err := filepath.EvalSymlinks(t.TempDir())
			require.NoError(t, err)
			v := &example{T: t, project: project}
			gittest.Sh(t, project, "echo old > a; git init -q; git add a; git commit -qm start")
			var registry Registry
			defer registry.Close()
			opened, err := registry.Open(t.Context(), configured(t, filepath.Dir(binary), map[string][]string{"worktree": {binary, t.TempDir()}}), "worktree")
			require.NoError(t, err)
			v.s = opened.(*program)
			v.ref, err = v.s.Create(t.Context(), CreateRequest{SandboxID: "0123abcd", PlanID: "plan", Resource: project})
			require.NoError(t, err)
			check(v)
			require.NoError(t, v.s.Cleanup(t.Context(), v.ref))
		})
	}
}

type example struct {
	*testing.T
	s       *program
	ref     Ref
	project string
}

type fileArguments struct {
	Ref     Ref    `json:"ref"`
	Path    string `json:"path"`
	Content []byte `json:"content,omitempty"`
}

func (v *example) write(path, content string) tree.Change {
	var change tree.Change
	require.NoError(v, v.s.call(v.Context(), "write", fileArguments{v.ref, path, []byte(content)}, &change))
	return change
}

func (v *example) read(path string) string {
	var result fileArguments
	require.NoError(v, v.s.call(v.Context(), "read", fileArguments{v.ref, path, nil}, &result))
	return string(result.Content)
}

func (v *example) changes() []tree.Change {
	diff, err := v.s.Diff(v.Context(), v.ref)
	require.NoError(v, err)
	assert.Equal(v, v.ref.SandboxID, diff.SandboxID)
	return diff.Entries
}

func (v *example) missing(path string) {
	err := v.s.call(v.Context(), "read", fileArguments{v.ref, path, nil}, nil)
	require.ErrorIs(v, err, errs.NotFound)
}

func (v *example) reference() {
	assert.NotEmpty(v, v.ref.SandboxID)
	assert.Equal(v, "plan", v.ref.PlanID)
	assert.Empty(v, v.changes())
}

func (v *example) writeAndDiff() {
	want := []tree.Change{{Path: "a", Operation: tree.Modified}, {Path: "dir/b", Operation: tree.Added}}
	assert.Equal(v, want, []tree.Change{v.write("a", "new"), v.write("dir/b", "\x00\xff")})
	assert.Equal(v, want, v.changes())
	assert.Equal(v, "\x00\xff", v.read("dir/b"))
	assert.Equal(v, "old\n", foldertest.Get(v, v.project, "a"))
	for _, path := range []string{"", "../outside"} {
		err := v.s.call(v.Context(), "write", fileArguments{v.ref, path, nil}, nil)
		require.ErrorIs(v, err, errs.InvalidArgument)
	}
}

func (v *example) commit() {
	v.write("a", "new\n")
	foldertest.Put(v, v.project, "mine", "the user's")
	require.NoError(v, v.s.Commit(v.Context(), v.ref))
	assert.Equal(v, "new\nthe user's", foldertest.Get(v, v.project, "a")+foldertest.Get(v, v.project, "mine"))
	assert.Empty(v, v.changes())

	v.write("a", "again\n")
	v.write("b", "too\n")
	foldertest.Put(v, v.project, "a", "the user's\n")
	require.ErrorIs(v, v.s.Commit(v.Context(), v.ref), errs.Conflict)
	assert.Equal(v, "the user's\n", foldertest.Get(v, v.project, "a"))
	assert.NoFileExists(v, filepath.Join(v.project, "b"))
}

func (v *example) rollback() {
	v.write("a", "new")
	v.write("b", "new")
	require.NoError(v, v.s.Rollback(v.Context(), v.ref))
	assert.Equal(v, "old\n", v.read("a"))
	v.missing("b")
	assert.Empty(v, v.changes())
}

func (v *example) checkpoints() {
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

func (v *example) cleanup() {
	v.write("b", "new")
	require.NoError(v, v.s.Cleanup(v.Context(), v.ref))
	v.missing("a")
	_, err := v.s.Diff(v.Context(), v.ref)
	require.ErrorIs(v, err, errs.NotFound)
	assert.Equal(v, "old\n", foldertest.Get(v, v.project, "a"))
}
