package workspace_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/folder/foldertest"
	"sandbox-mcp/internal/workspace"
)

const cacheTag = "Signature: 8a477f597d28d172789f06886806bc55\n"

func TestWhatAScanLeftOutIsNeverDeletedInTheProject(t *testing.T) {
	t.Parallel()
	excluding := workspace.Settings{Rules: folder.Rules{Exclude: []string{"data/"}}}
	for name, hide := range map[string]func(*box) workspace.Outcome{
		"excluded": func(b *box) workspace.Outcome { b.Configure(excluding); return b.write() },
		"tagged":   func(b *box) workspace.Outcome { return b.write("data/"+folder.CacheTag, cacheTag) },
		"restored while excluded": func(b *box) workspace.Outcome {
			first := b.write().Head
			b.Configure(excluding)
			b.write()
			return b.restore(first).Outcome
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, map[string]string{"a": "1", "data/precious": "1"})
			b := w.box("default", nil)
			hidden := hide(b)
			assert.Empty(t, hidden.Changed)

			b.Configure(workspace.Settings{})
			require.NoError(t, b.Fork(t.Context(), hidden.Head, "fork", time.Now()))
			fork := w.box("fork", nil)
			assert.Empty(t, fork.apply().Changed)
			fork.prepare()
			assert.Equal(t, "1", fork.get("data/precious"))

			b.restore(hidden.Head)
			assert.Empty(t, b.apply().Changed)
			assert.Equal(t, "1", w.get("data/precious"))
		})
	}
}

func TestApplyNamesWhatItLeavesOut(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{".gitignore": ".env\n", ".env": "1", ".git/description": "1"})
	b := w.box("default", nil)
	b.write(".env", "2", "cache/f", "2", "plain", "2")
	w.put("cache/f", "1")
	w.put("cache/"+folder.CacheTag, cacheTag)
	applied := b.apply("", ".git")
	assert.Equal(t, "a:plain", show(applied.Changed))
	assert.Regexp(t, `ignores them: \.env\..*TAG: cache\..*No file in \.git`, strings.Join(applied.Notes, " "))
	assert.Equal(t, "1", w.get("cache/f"))
}

func TestPreviousIsTheSameStateForEveryTool(t *testing.T) {
	t.Parallel()
	w := newWorld(t, nil)
	b := w.box("default", nil)
	b.write("saved", "1")
	foldertest.Put(t, b.dir, "unsaved", "1")
	assert.Equal(t, "a:unsaved", b.diff(workspace.DiffRequest{From: workspace.NamePrevious}))
	require.NoError(t, b.Fork(t.Context(), workspace.NamePrevious, "fork", time.Now()))
	assert.Equal(t, "d:unsaved", show(b.restore(workspace.NamePrevious).Changed))
	assert.Equal(t, b.list(), w.box("fork", nil).list())
}
