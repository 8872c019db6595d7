package foreign

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/test/testenv"
)

func TestFind(t *testing.T) {
	testenv.NeedProgram(t, "git")
	project := t.TempDir()
	script := exec.Command("sh", "-ec", `
		put() { for file; do mkdir -p "$(dirname "$file")"; : >"$file"; done; }
		git init -q
		printf 'node_modules/\ntarget/\nout/\n' >.gitignore
		put package.json pnpm-lock.yaml node_modules/a/node_modules/b 'my [rust]/Cargo.toml' 'my [rust]/target/debug/a' unbuilt/Cargo.toml
		put java/pom.xml java/target/A.class out/a api/requirements.txt api/env/pyvenv.cfg kept/pyvenv.cfg fixture/node_modules/a
		echo '*' >api/env/.gitignore
		git add -f fixture`)
	script.Dir, script.Env = project, []string{"HOME=" + project, "PATH=" + os.Getenv("PATH")}
	output, err := script.CombinedOutput()
	require.NoError(t, err, "%s", output)
	venv := Folder{"api/env", "python3 -m venv env && env/bin/pip install -r requirements.txt"}

	found, err := Find(t.Context(), project, Options{OtherSystem: true})
	require.NoError(t, err)
	assert.Equal(t, []Folder{venv, {"my [rust]/target", "cargo build"}, {"node_modules", "npx pnpm install"}}, found.Folders)
	patterns := ignore.Compile(found.Patterns)
	for _, path := range []string{"api/env", "my [rust]/target", "node_modules", "added/later/node_modules", "unbuilt/target"} {
		assert.True(t, patterns.Match(path, true), path)
	}
	for _, path := range []string{"java/target", "out", "kept", "fixture/node_modules", ".venv"} {
		assert.False(t, patterns.Match(path, true), "%s works anywhere, or git does not ignore it", path)
	}

	found, err = Find(t.Context(), project, Options{})
	require.NoError(t, err)
	assert.Equal(t, Found{[]string{"/api/env/"}, []Folder{venv}}, found, "on the same system, only what points to the host's programs")

	found, err = Find(t.Context(), project, Options{OtherSystem: true, Exclude: []string{"!node_modules/", "target"}})
	require.NoError(t, err)
	assert.Equal(t, []Folder{venv}, found.Folders, "the user's own patterns win")

	_, err = Find(t.Context(), filepath.Join(project, "none"), Options{})
	require.ErrorIs(t, err, os.ErrNotExist)
}
