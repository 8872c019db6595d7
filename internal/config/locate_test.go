package config

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/errs"
)

func isolateHome(t *testing.T) *fixture {
	f := newFixture(t)
	t.Setenv("HOME", f.Home)
	for _, name := range []string{"XDG_CONFIG_HOME", "XDG_STATE_HOME", "SANDBOX_MCP_STATE_DIR"} {
		t.Setenv(name, "")
	}
	return f
}

func TestLocateProject(t *testing.T) {
	f := isolateHome(t)
	for path, text := range map[string]string{
		".git/HEAD": "", "project/.git/HEAD": "", "project/a/b/file": "", "project/tree/.git": "gitdir: ../.git/worktrees/tree",
		"project/tree/c/.git/stray": "", "plain/d/file": "",
	} {
		f.write(filepath.Join(f.Home, path), text)
	}
	require.NoError(t, os.Symlink("project/a", f.Home+"/link"))
	for _, c := range []struct{ named, work, project, start string }{
		{"", "~/project", "project", ""},
		{"", "~/project/a/b", "project", "a/b"},
		{"", "~/link", "project", "a"},
		{"", "~/project/tree/c", "project/tree", "c"},
		{"", "~/plain/d", "plain/d", ""},
		{"~/project/a", "~/project/a/b", "project/a", "b"},
		{"~/project", "/", "project", ""},
		{"~", "~/plain", "", "plain"},
	} {
		places, err := Locate(Flags{Project: c.named, WorkDir: c.work})
		require.NoError(t, err)
		require.NoError(t, places.CheckProject())
		assert.Equal(t, []string{filepath.Join(f.Home, c.project), c.start}, []string{places.Project, places.Start}, c)
	}
	for _, work := range []string{"/", "~"} {
		places, err := Locate(Flags{WorkDir: work})
		require.NoError(t, err)
		require.ErrorIs(t, places.CheckProject(), errs.LimitExceeded)
		require.ErrorContains(t, places.CheckProject(), "--project")
	}
	for _, flags := range []Flags{{Project: "~/absent"}, {Project: "~/plain/d/file"}, {WorkDir: "~/absent"}} {
		_, err := Locate(flags)
		require.ErrorIs(t, err, errs.InvalidArgument)
	}
}

func TestLocateFolders(t *testing.T) {
	f := isolateHome(t)
	t.Chdir(f.Project)
	locate := func(flags Flags) Places {
		places, err := Locate(flags)
		require.NoError(t, err)
		return places
	}
	assert.Equal(t, f.Home+"/.local/state/sandbox-mcp", locate(Flags{}).StateDir)
	assert.Equal(t, f.UserFile, locate(Flags{}).UserFile)
	assert.Equal(t, f.Project+"/c.yaml", locate(Flags{Config: "c.yaml"}).ConfigFile)
	t.Setenv("HOME", "")
	_, err := Locate(Flags{})
	require.ErrorContains(t, err, "--state-dir")
	t.Setenv("XDG_STATE_HOME", "/xdg")
	assert.Equal(t, "/xdg/sandbox-mcp", locate(Flags{}).StateDir)
	t.Setenv("SANDBOX_MCP_STATE_DIR", "/variable")
	assert.Equal(t, "/variable", locate(Flags{}).StateDir)
	assert.Equal(t, f.Project+"/flag", locate(Flags{StateDir: "flag"}).StateDir)
}
