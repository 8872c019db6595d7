package workspace_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/strategy"
)

// A fakeStrategy notes the calls that change its view.
type fakeStrategy struct {
	strategy.Strategy
	changes []tree.Change
	calls   []string
	err     error
}

func (f *fakeStrategy) note(call string) error {
	f.calls = append(f.calls, call)
	return f.err
}

func (f *fakeStrategy) Diff(context.Context, strategy.Ref) (strategy.Diff, error) {
	return strategy.Diff{Entries: f.changes}, nil
}

func (f *fakeStrategy) Commit(context.Context, strategy.Ref) error   { return f.note("commit") }
func (f *fakeStrategy) Rollback(context.Context, strategy.Ref) error { return f.note("rollback") }

func (f *fakeStrategy) Checkpoint(_ context.Context, _ strategy.Ref, name string) error {
	return f.note("checkpoint " + name)
}

func (f *fakeStrategy) RestoreCheckpoint(_ context.Context, _ strategy.Ref, name string) error {
	return f.note("restore " + name)
}

func TestACustomResourceGoesAlongWithTheFiles(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{"a": "old", "b": "old"})
	b, fake := w.box("default", nil), &fakeStrategy{changes: []tree.Change{{Path: "users", Operation: tree.Added}}}
	b.Workspace = workspace.New(workspace.Options{
		History: w.history("default"), Session: b.session, Project: w.project, Custom: &workspace.Custom{Strategy: fake},
	}, workspace.Settings{})

	b.write("a", "new", "b", "new")
	assert.Equal(t, "m:a m:b a:users", b.diff(workspace.DiffRequest{}))
	saved, _, err := b.Snapshot(t.Context(), workspace.SnapshotRequest{}, workspace.Cause{})
	require.NoError(t, err)
	b.restore(workspace.NameBase)
	b.restore(saved.ID)
	b.apply("a")
	assert.Equal(t, []string{"checkpoint " + saved.ID, "rollback", "restore " + saved.ID}, fake.calls, "an apply of some paths commits nothing")

	fake.err = errs.Conflict
	_, err = b.Apply(t.Context(), workspace.ApplyRequest{}, workspace.Cause{})
	require.ErrorIs(t, err, errs.Conflict)
	assert.Equal(t, "old", w.get("b"), "no file is written if the strategy refuses")

	fake.err, fake.calls = nil, nil
	assert.Equal(t, "m:b a:users", show(b.apply().Changed))
	assert.Equal(t, []string{"commit"}, fake.calls)
	assert.Equal(t, "new", w.get("b"))
}

func TestACustomFolderIsWrittenByItsStrategyAlone(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{"a": "old"})
	b, fake := w.box("default", nil), &fakeStrategy{}
	b.Workspace = workspace.New(workspace.Options{
		History: w.history("default"), Session: b.session, InPlace: true,
		Custom: &workspace.Custom{Strategy: fake, Ref: strategy.Ref{Folder: b.dir}, Project: w.dir},
	}, workspace.Settings{})

	assert.Empty(t, b.apply().Checkpoint)
	b.write("a", "new")
	_, errPaths := b.Apply(t.Context(), workspace.ApplyRequest{Paths: []string{"a"}}, workspace.Cause{})
	require.ErrorIs(t, errPaths, errs.InvalidArgument)
	_, errRefused := b.Apply(t.Context(), workspace.ApplyRequest{}, workspace.Cause{}, func(*workspace.Plan) error { return errs.Denied })
	require.ErrorIs(t, errRefused, errs.Denied)
	assert.Empty(t, fake.calls)

	assert.NotEmpty(t, b.apply().Checkpoint)
	assert.Equal(t, []string{"commit"}, fake.calls)
	assert.Equal(t, "old", w.get("a"))
	assert.Empty(t, b.diff(workspace.DiffRequest{}))
}
