// Package gittest runs real git for tests, apart from the settings of whoever runs them.
package gittest

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

// Isolate gives the test a home folder with only an identity in it, and returns its path.
func Isolate(tb testing.TB) string {
	tb.Helper()
	testenv.NeedProgram(tb, "git")
	home := tb.TempDir()
	tb.Setenv("HOME", home)
	tb.Setenv("XDG_CONFIG_HOME", filepath.Join(home, ".config"))
	tb.Setenv("GIT_CONFIG_NOSYSTEM", "1")
	Sh(tb, home, `printf '%s\n' '[user]' name=Tester email=tester@example.com '[init]' defaultBranch=main \
		'[protocol "file"]' allow=always '[core]' fsync=none '[gc]' auto=0 '[maintenance]' auto=false >.gitconfig`)
	return home
}

// NeedReftable puts a git that has reftable first on the test's PATH, and returns its folder. That is the one
// which SANDBOX_MCP_TEST_GIT names, or else the usual one.
func NeedReftable(tb testing.TB) string {
	tb.Helper()
	git := os.Getenv("SANDBOX_MCP_TEST_GIT")
	if git == "" {
		git = testenv.NeedProgram(tb, "git")
	}
	if err := exec.CommandContext(tb.Context(), git, "init", "-q", "--ref-format=reftable", tb.TempDir()).Run(); err != nil {
		testenv.Missing(tb, "%s has no reftable (%v); set SANDBOX_MCP_TEST_GIT to git 2.45 or later", git, err)
	}
	dir := filepath.Dir(git)
	tb.Setenv("PATH", dir+string(os.PathListSeparator)+os.Getenv("PATH"))
	return dir
}

// Sh runs a script that must succeed, and returns its output without the last newlines.
func Sh(tb testing.TB, dir, script string) string {
	tb.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(tb.Context(), "sh", "-ec", script)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	require.NoError(tb, err, "%s\n%s%s", script, out, stderr.String())
	return strings.TrimRight(string(out), "\n")
}
