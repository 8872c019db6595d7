package workspace_test

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/workspace"
)

// A world is a project with a real store.
type world struct {
	*testing.T
	dir         string
	state       string
	store       *store.Store
	checkpoints checkpoint.Store
	project     *workspace.Project
	rules       folder.Rules
	remote      bool // fill workspaces through their guests
}

func newWorld(t *testing.T, files map[string]string) *world {
	t.Helper()
	w := &world{T: t, dir: foldertest.Temp(t), state: t.TempDir()}
	var err error
	w.store, err = store.Open(t.Context(), store.Options{Dir: w.state})
	require.NoError(t, err)
	w.checkpoints, w.project = w.store.Checkpoints(""), workspace.NewProject(w.dir, filepath.Join(w.state, "index"), w.store.Records())
	t.Cleanup(func() {
		w.project.Close()
		require.NoError(t, w.store.Close())
	})
	for path, content := range files {
		w.put(path, content)
	}
	return w
}

func (w *world) put(path, content string) { foldertest.Put(w, w.dir, path, content) }
func (w *world) get(path string) string   { return foldertest.Get(w, w.dir, path) }
func (w *world) list() map[string]string  { return foldertest.List(w, w.dir, false) }

// A box is a workspace with a real guest, whose folder the test changes directly.
type box struct {
	*workspace.Workspace
	t       *world
	dir     string
	session *wire.Session
}

func (w *world) history(name string) workspace.History {
	return workspace.History{Store: w.checkpoints, Scope: "project", Name: name}
}

func (w *world) box(name string, template *workspace.Template) *box {
	w.Helper()
	seed, err := w.history(name).Seed(w.Context(), workspace.SeedOptions{
		Template: template, Rules: w.rules, Progress: func(string, int64, int64) {},
		Source: func(context.Context) (*workspace.Project, error) { return w.project, nil },
	})
	require.NoError(w, err)
	defer seed.Close()
	b, state := &box{t: w, dir: foldertest.Temp(w)}, w.TempDir()
	if !w.remote {
		require.NoError(w, seed.FillFolder(w.Context(), b.dir, state, func() error { return nil }))
	}
	b.session = guesttest.New(w, guest.Options{Root: b.dir, State: state, Linger: true}).Connect(w)
	if w.remote {
		require.NoError(w, seed.Send(w.Context(), b.session))
	}
	b.reopen(w.history(name))
	return b
}

// reopen forgets what a process would keep in memory.
func (b *box) reopen(history workspace.History) {
	b.Workspace = workspace.New(workspace.Options{History: history, Session: b.session, Project: b.t.project}, workspace.Settings{Rules: b.t.rules})
}

func (b *box) fork(name string) *box {
	b.t.Helper()
	id, template, err := b.Template(b.t.Context(), b.dir)
	require.NoError(b.t, err)
	require.NoError(b.t, b.Fork(b.t.Context(), id, name, time.Now()))
	return b.t.box(name, template)
}

func (b *box) get(path string) string  { return foldertest.Get(b.t, b.dir, path) }
func (b *box) list() map[string]string { return foldertest.List(b.t, b.dir, false) }

// write is a call that changes files. A content of "" removes the path.
func (b *box) write(pairs ...string) workspace.Outcome {
	b.t.Helper()
	for i := 0; i < len(pairs); i += 2 {
		if pairs[i+1] == "" {
			require.NoError(b.t, os.RemoveAll(filepath.Join(b.dir, pairs[i])))
		} else {
			foldertest.Put(b.t, b.dir, pairs[i], pairs[i+1])
		}
	}
	outcome, err := b.Record(b.t.Context(), workspace.Cause{Author: "agent", Summary: "write", Call: "write"})
	require.NoError(b.t, err)
	return outcome
}

func (b *box) restore(name string) workspace.Restored {
	b.t.Helper()
	restored, err := b.Restore(b.t.Context(), workspace.RestoreRequest{Checkpoint: name}, workspace.Cause{})
	require.NoError(b.t, err)
	return restored
}

// Apply plans and writes. Each of between sees the plan before it is written, and its error stops the apply.
func (b *box) Apply(ctx context.Context, request workspace.ApplyRequest, cause workspace.Cause, between ...func(*workspace.Plan) error) (workspace.Applied, error) {
	pending, err := b.PlanApply(ctx, request)
	if err != nil {
		return workspace.Applied{}, err
	}
	defer pending.Close()
	for _, see := range between {
		if err := see(pending.Plan); err != nil {
			return workspace.Applied{}, err
		}
	}
	return pending.Write(ctx, cause)
}

func (b *box) apply(paths ...string) workspace.Applied {
	b.t.Helper()
	applied, err := b.Apply(b.t.Context(), workspace.ApplyRequest{Paths: paths}, workspace.Cause{})
	require.NoError(b.t, err)
	return applied
}

func (b *box) prepare() string {
	b.t.Helper()
	prepared, err := b.Prepare(b.t.Context())
	require.NoError(b.t, err)
	if prepared.Behind != "" {
		prepared.Notes = append(prepared.Notes, "Behind: a pull brings that in.")
	}
	return strings.Join(prepared.Notes, " ")
}

func (b *box) diff(request workspace.DiffRequest) (changed string) {
	b.t.Helper()
	require.NoError(b.t, b.Diff(b.t.Context(), request, func(d *workspace.Difference) error {
		changed = show(d.Changed)
		return nil
	}))
	return changed
}

func show(changes []tree.Change) string {
	var words []string
	for _, c := range changes {
		words = append(words, string(c.Operation[0])+":"+c.Path)
	}
	return strings.Join(words, " ")
}

func modTime(t *testing.T, dir, path string) time.Time {
	t.Helper()
	info, err := os.Lstat(filepath.Join(dir, path))
	require.NoError(t, err)
	return info.ModTime()
}
