package workspace_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/workspace"
)

// restart gives the box a new guest with that state folder, and a new host.
func (b *box) restart(state string) {
	b.session = guesttest.New(b.t, guest.Options{Root: b.dir, State: state, Linger: true}).Connect(b.t)
	b.reopen(b.History)
}

// reboot is restart after the machine went down.
func (b *box) reboot(state string) {
	foldertest.Put(b.t, state, "epoch", "another-boot 1\n")
	b.restart(state)
}

func (b *box) checkpoints() []checkpoint.Checkpoint {
	history, err := b.Recent(b.t.Context(), 100)
	require.NoError(b.t, err)
	return history
}

func TestAPowerCutTakesTheWorkspaceBackAndKeepsWhatWasFound(t *testing.T) {
	for name, first := range map[string]func(*box){
		"a call":   func(b *box) { b.prepare() },
		"a record": func(b *box) { assert.Zero(t, b.write().Count) },
		"an apply": func(b *box) { b.apply() },
		"a clean-up": func(b *box) {
			_, err := b.Save(t.Context(), checkpoint.Automatic, workspace.Cause{})
			require.NoError(t, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, map[string]string{"emptied": "content", "lost": "content"})
			b := w.box("main", nil)
			start := b.list()
			b.write("work", "the agent's")
			want := b.list()
			require.NoError(t, errors.Join(os.Truncate(filepath.Join(b.dir, "emptied"), 0), os.Remove(filepath.Join(b.dir, "lost"))))
			foldertest.Put(t, b.dir, "later", "in no checkpoint")
			found := b.list()

			b.reboot(t.TempDir())
			first(b)
			require.Equal(t, want, b.list())
			assert.Equal(t, "content", w.get("emptied"))
			doubted, err := b.Find(t.Context(), "in-doubt")
			require.NoError(t, err)
			if name != "an apply" {
				b.reopen(b.History)
				assert.Contains(t, b.prepare(), doubted.ID)
				assert.Empty(t, b.prepare())
				b.restore(workspace.NamePrevious)
				assert.Equal(t, start, b.list())
			}
			b.restore(doubted.ID)
			assert.Equal(t, found, b.list())
		})
	}
}

func TestNothingIsTakenBackWithoutCause(t *testing.T) {
	b, state := newWorld(t, map[string]string{"a": "content"}).box("main", nil), t.TempDir()
	unchanged := func(why string, restart func(string)) {
		t.Helper()
		files, history := b.list(), b.checkpoints()
		restart(state)
		assert.Empty(t, b.prepare(), why)
		assert.Equal(t, files, b.list(), why)
		assert.Equal(t, history, b.checkpoints(), why)
	}
	unchanged("a reboot that lost nothing", b.reboot)
	foldertest.Put(t, b.dir, "later", "in no checkpoint")
	unchanged("a killed guest", b.restart)
	require.NoError(t, os.Remove(filepath.Join(state, "epoch")))
	unchanged("the state of an older version", b.restart)

	b.Configure(workspace.Settings{Manual: true})
	b.write("unsaved", "work")
	unchanged("a reboot with no automatic checkpoints", b.reboot)
}

func TestAWholeStateOlderThanTheHeadIsTakenBack(t *testing.T) {
	b, state := newWorld(t, map[string]string{"a": "content"}).box("main", nil), t.TempDir()
	b.restart(state)
	b.Configure(workspace.Settings{Manual: true})
	b.write("unsaved", "work")
	foldertest.Put(t, b.dir, "saved", "work")
	_, err := b.Save(t.Context(), checkpoint.Automatic, workspace.Cause{})
	require.NoError(t, err)
	require.NoError(t, os.Remove(filepath.Join(b.dir, "saved")))
	b.reboot(state)
	assert.Contains(t, b.prepare(), "went down")
	assert.Equal(t, "work", b.get("saved"))
}

func TestARecoveryThatFailsIsTriedAgain(t *testing.T) {
	w := newWorld(t, map[string]string{"thing": "a file"})
	w.rules.Exclude = []string{"*.bin"}
	b := w.box("main", nil)
	require.NoError(t, os.Remove(filepath.Join(b.dir, "thing")))
	foldertest.Put(t, b.dir, "thing/data.bin", "in the way")
	b.reboot(t.TempDir())
	for range 2 {
		assert.Contains(t, b.prepare(), "could not be checked")
		assert.Len(t, b.checkpoints(), 3)
	}
	require.NoError(t, os.RemoveAll(filepath.Join(b.dir, "thing")))
	assert.Contains(t, b.prepare(), "went down")
	assert.Equal(t, "a file", b.get("thing"))
}

func TestTheUsersOwnFolderIsNeverTakenBack(t *testing.T) {
	b := newWorld(t, map[string]string{"a": "content"}).box("main", nil)
	require.NoError(t, os.Remove(filepath.Join(b.dir, "a")))
	b.reboot(t.TempDir())
	b.Workspace = workspace.New(workspace.Options{History: b.History, Session: b.session, InPlace: true}, workspace.Settings{})
	assert.Empty(t, b.prepare())
	_, err := os.Stat(filepath.Join(b.dir, "a"))
	require.ErrorIs(t, err, fs.ErrNotExist)
}
