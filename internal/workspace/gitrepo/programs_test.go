package gitrepo_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/test/testenv"
)

// moveIn makes a new home folder with the settings the test's.
func (w *world) moveIn(settings gitrepo.Settings) {
	home := w.TempDir()
	put := func(name string, content []byte, mode os.FileMode) {
		require.NoError(w, os.MkdirAll(filepath.Dir(filepath.Join(home, name)), 0o755))
		require.NoError(w, os.WriteFile(filepath.Join(home, name), content, mode))
	}
	for name, content := range settings.HomeFiles() {
		put(name, content, 0o644)
	}
	for name, program := range settings.Programs {
		put(name, program.Content, program.Mode)
	}
	w.Setenv("HOME", home)
	w.Setenv("XDG_CONFIG_HOME", "")
}

func TestOnlyASpeltOutCredentialKeepsAFilterBehind(t *testing.T) {
	w := newWorld(t)
	for command, stays := range map[string]bool{
		"vault --token=HUSH":                       true,
		"vault --api-key HUSH":                     true,
		"DB_PASSWORD=HUSH scramble":                true,
		"openssl enc -pass pass:HUSH":              true,
		`curl -H "Authorization: Bearer HUSH" x`:   true,
		"sync https://me:HUSH@example.com":         true,
		"sed s/KEY/ghp_HUSH5678901234567890/":      true,
		"strip-secrets --quiet":                    false,
		"sed s/password=.*/password=REDACTED/":     false,
		`vault --token="$TOKEN" --password-file x`: false,
		`grep -vE "ghp_[A-Za-z0-9]{36}"`:           false,
	} {
		w.sh("main", "git config --global filter.f.clean '"+command+"'")
		settings := w.settings("main")
		config := string(settings.HomeFiles()[".gitconfig"])
		assert.NotContains(t, config, "HUSH")
		assert.Equal(t, stays, len(settings.Notices) > 0, command)
	}
}

func TestARepositoryCannotHaveProgramsCopied(t *testing.T) {
	w := newWorld(t)
	w.sh("main", `mkdir ~/bin; echo '#!/bin/sh' >~/bin/pre-commit; chmod +x ~/bin/*
git config core.hooksPath '~/bin'; git config filter.f.clean '~/bin/pre-commit'`)
	settings := w.settings("main")
	assert.Empty(t, settings.Programs)
	require.Len(t, settings.Notices, 1)
	assert.Contains(t, settings.Notices[0], "do not run in the sandbox")
}

func TestLFSWithoutGitLFS(t *testing.T) {
	testenv.NeedProgram(t, "git-lfs")
	w := newWorld(t)
	w.sh("main", `git lfs install --local --skip-repo; git lfs track '*.bin'; git add .gitattributes; commit a.bin; rm -r .git/hooks
mkdir ~/bin; for name in sh git cat sed wc tr head mktemp mkdir mv rm sha256sum; do ln -s "$(command -v $name)" ~/bin; done`)
	settings, bin, path := w.settings("main"), os.Getenv("HOME")+"/bin", os.Getenv("PATH")
	require.True(t, settings.UsesLFS())
	box := w.sandbox("main")
	w.moveIn(settings.WithoutLFS())

	t.Setenv("PATH", bin)
	assert.Equal(t, "a.bin\nb.bin", w.sh(box, "git status -s; commit b.bin; rm *.bin; git checkout -q .; cat a.bin b.bin"))
	assert.Contains(t, w.sh(box, "mv .git/lfs ~; rm a.bin; git checkout a.bin 2>&1; git status -s; rm -rf .git/lfs; mv ~/lfs .git"), "a.bin stays an LFS pointer")

	t.Setenv("PATH", path)
	assert.Equal(t, w.sh(box, "git lfs pointer --file=b.bin"), w.sh(box, "git lfs install >&2; git lfs fsck >&2; git show HEAD:b.bin"))
}
