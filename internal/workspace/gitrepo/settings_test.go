package gitrepo_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/workspace/gitrepo"
)

func (w *world) settings(project string) gitrepo.Settings {
	settings, err := gitrepo.LoadSettings(w.Context(), w.path(project))
	require.NoError(w, err)
	return settings
}

func TestHomeFiles(t *testing.T) {
	w := newWorld(t)
	w.sh("main", `echo '*.local' >~/ignore; printf '[user]\nname = "Work; \\"A\\" Name"' >~/work
set_() { git config --global "$@"; }
set_ includeIf.gitdir:main/.path '~/work'; set_ core.excludesFile '~/ignore'; set_ core.autocrlf input; set_ filter.lfs.required false
set_ alias.who 'log -1 --format=%an'; set_ alias.up '!curl -H "Authorization: HUSH"'; set_ alias.get 'fetch https://HUSH@example.com'
set_ commit.gpgSign true; set_ credential.helper HUSH; set_ github.token HUSH; set_ http.extraHeader HUSH; set_ user.signingKey HUSH`)
	settings, home := w.settings("main"), t.TempDir()
	assert.Equal(t, []string{"*.local"}, settings.Ignore)
	for name, content := range settings.HomeFiles() {
		assert.NotContains(t, string(content), "HUSH")
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(home, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(home, name), content, 0o644))
	}
	t.Setenv("HOME", home)
	assert.Equal(t, "Work; \"A\" Name\ninput\nfalse",
		w.sh("main", "touch a.local; commit inside; git status --short; git who; git config core.autocrlf; git config filter.lfs.required"))
}

func TestSettingsNeedNeitherRepositoryNorGit(t *testing.T) {
	w := newWorld(t)
	w.sh("", "mkdir -p ~/.config/git; echo usual >~/.config/git/ignore")
	withGit := w.settings("")
	assert.Equal(t, []string{"usual"}, withGit.Ignore)
	assert.Contains(t, string(withGit.HomeFiles()[".gitconfig"]), "Tester")
	t.Setenv("PATH", "/nowhere")
	assert.Equal(t, withGit.HomeFiles(), w.settings("").HomeFiles())
}

func TestARepositoryCannotNameAnyFileAsItsIgnoreFile(t *testing.T) {
	w := newWorld(t)
	w.sh("main", "echo HUSH >~/diary; git config core.excludesFile '~/diary'")
	assert.Empty(t, w.settings("main").Ignore)
	w.sh("main", "echo own >.ignore; git config core.excludesFile .ignore")
	assert.Equal(t, []string{"own"}, w.settings("main").Ignore)
}
