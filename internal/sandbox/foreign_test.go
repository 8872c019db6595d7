package sandbox_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/sandboxtest"
	"sandbox-mcp/internal/workspace"
)

func TestFoldersBuiltForAMacStayOnIt(t *testing.T) {
	t.Parallel()
	site := sandboxtest.New(t, "")
	put := func(name, content string) {
		path := filepath.Join(site.Project, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(content), 0o644))
	}
	put(".gitignore", "node_modules\n.venv\n/target\n.env\n")
	put("target/CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55")
	for _, name := range []string{"package.json", "package-lock.json", "Cargo.toml", ".env", "node_modules/a.node", "target/a", ".venv/pyvenv.cfg"} {
		put(name, "mac")
	}
	// These sandboxes are filled through their guests, as over ssh.
	elsewhere := site.Providers()
	elsewhere[0].Properties.OnHost = false
	options, cfg := sandbox.Options{Providers: elsewhere, System: "darwin/arm64"}, site.Config("")
	m := site.Manager(options)

	conn := ensure(t, m, cfg)
	assert.Equal(t, ".env .gitignore Cargo.toml package-lock.json package.json", sh(t, conn, "echo $(LC_ALL=C ls -A)"))
	notice := strings.Join(conn.Notices(), "\n")
	for _, word := range []string{".venv, node_modules", "`npm ci`", "`cargo build`", "python3 -m venv .venv"} {
		assert.Contains(t, notice, word)
	}

	sh(t, conn, "mkdir node_modules target && echo linux | tee node_modules/a.node node_modules/b.node target/a work")
	put("later/node_modules/c.node", "mac")
	put("node_modules/a.node", "mac again")
	require.NoError(t, m.Close())
	conn = ensure(t, site.Manager(options), cfg)
	assert.Empty(t, conn.Notices(), "another process leaves out the same, and has nothing new to say")
	_, err := conn.Workspace.Pull(t.Context(), workspace.PullRequest{}, workspace.Cause{})
	require.NoError(t, err)
	assert.Equal(t, "linux", sh(t, conn, "test ! -e later/node_modules && cat node_modules/a.node"))

	_, err = conn.Workspace.PlanApply(t.Context(), workspace.ApplyRequest{Paths: []string{"node_modules"}})
	require.ErrorContains(t, err, "excluded", "not even an apply that names it")
	sh(t, conn, "ln -s work .venv")
	pending, err := conn.Workspace.PlanApply(t.Context(), workspace.ApplyRequest{Paths: []string{".venv", "work"}})
	require.NoError(t, err)
	_, err = pending.Write(t.Context(), workspace.Cause{})
	pending.Close()
	require.ErrorContains(t, err, "a folder there that sandboxes leave out", "a link does not replace it")
	assert.NoFileExists(t, filepath.Join(site.Project, "work"))
	sh(t, conn, "rm .venv")
	pending, err = conn.Workspace.PlanApply(t.Context(), workspace.ApplyRequest{})
	require.NoError(t, err)
	_, err = pending.Write(t.Context(), workspace.Cause{})
	pending.Close()
	require.NoError(t, err)
	assert.FileExists(t, filepath.Join(site.Project, "work"))
	assert.NoFileExists(t, filepath.Join(site.Project, "node_modules/b.node"))
	for name, want := range map[string]string{"node_modules/a.node": "mac again", "target/a": "mac"} {
		content, err := os.ReadFile(filepath.Join(site.Project, name))
		require.NoError(t, err)
		assert.Equal(t, want, string(content))
	}

	// An undo knows no sandbox, and must still not read what is left out.
	put("target/large", strings.Repeat("x", 1<<20))
	small := sandbox.Rules(cfg)
	small.MaxSize = 1 << 19
	m = site.Manager(options)
	_, err = m.Projects.Of(cfg).UndoApply(t.Context(), site.Store(site.State).Checkpoints(""), small, workspace.UndoRequest{})
	require.NoError(t, err)
	assert.NoFileExists(t, filepath.Join(site.Project, "work"))
	assert.Contains(t, m.Projects.Rules(t.Context(), cfg).Exclude, "node_modules/")

	// Back on this machine the folders come from the project again, and their absence was no work.
	m = site.Manager(sandbox.Options{})
	conn = ensure(t, m, site.Config("workspace: {instructions: other}"))
	_, err = conn.Workspace.Pull(t.Context(), workspace.PullRequest{}, workspace.Cause{})
	require.NoError(t, err)
	assert.Equal(t, "mac again", sh(t, conn, "cat node_modules/a.node"))

	// A checkpoint that has them does not take them to the other system.
	conn = ensure(t, site.Manager(options), cfg)
	sh(t, conn, "test ! -e node_modules && test ! -e .venv && test ! -e target")

	same, err := site.Manager(sandbox.Options{Providers: elsewhere}).Ensure(t.Context(), cfg, sandbox.Ref{Name: "same-system"})
	require.NoError(t, err)
	sh(t, same, "test -e node_modules/a.node && test -e target/a && test ! -e .venv")
}
