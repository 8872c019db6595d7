package gitrepo_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/test/testenv/gittest"
)

func TestSteeringPathsAreFoundAsGitFindsThem(t *testing.T) {
	for name, c := range map[string]struct{ script, path string }{
		"global":          {"git config --global core.hooksPath tools/checks", "tools/checks"},
		"comment":         {`printf '[core]\nhooksPath = "my hooks" ; ours\n' >>.git/config`, "my hooks"},
		"home":            {"git config --global core.hooksPath '~/project/h/'", "h"},
		"included":        {`git config include.path ../shared; printf '[core]\nhooksPath=h\n' >shared`, "h"},
		"absent include":  {"git config include.path ../shared", "shared"},
		"linked hook":     {"mkdir -p h; git config core.hooksPath h; ln -s ../scripts/check h/pre-commit", "scripts/check"},
		"link from afar":  {"mkdir real; ln -s project/real ~/hooks; git config core.hooksPath '~/hooks/new'", "real/new"},
		"link from git's": {"mkdir -p .git/hooks; ln -s ../../check .git/hooks/pre-push", "check"},
	} {
		t.Run(name, func(t *testing.T) {
			home := gittest.Isolate(t)
			project := gittest.Sh(t, home, "git init -q project; cd project; mkdir sub; "+c.script+"; pwd -P")
			for _, dir := range []string{project, project + "/sub"} {
				paths, err := gitrepo.SteeringPaths(t.Context(), dir)
				require.NoError(t, err)
				assert.Contains(t, paths, project+"/"+c.path)
			}
		})
	}
}

func TestSettingsKnowWhenTheyAreStale(t *testing.T) {
	home := gittest.Isolate(t)
	gittest.Sh(t, home, "git init -q project; git config --global include.path later; mkdir -p .config/git")
	for _, change := range []string{
		"git config --global user.name Other", "echo '*.local' >.config/git/ignore", "rm .config/git/ignore", "touch later", "git -C project config a.b c",
	} {
		gittest.Sh(t, home, "find . -type f -exec touch -t 200001010000 {} +")
		settings, err := gitrepo.LoadSettings(t.Context(), home+"/project")
		require.NoError(t, err)
		assert.False(t, settings.Stale(), change)
		gittest.Sh(t, home, change)
		assert.True(t, settings.Stale(), change)
	}
}
