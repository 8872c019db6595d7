package outside

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFind(t *testing.T) {
	root := t.TempDir()
	project := filepath.Join(root, "project")
	for name, content := range map[string]string{
		"a/f": "", "b/f": "", "c/f": "", "d/f": "", "e/f": "", "f/f": "", "g/f": "", "unused/f": "", "project/inner/f": "",
		"project/go.mod":                      "module x\nreplace example.com/a => ../a\nreplace (\n\tx.org/b v1.0.0 => ../b // why\n\ti => ./inner\n\tm => ../missing\n)\n// replace u => ../unused\n",
		"project/go.work":                     "use (\n\t.\n\t../c\n)\n",
		"project/web/package.json":            `{"dependencies": {"dee": "file:../../d", "i": "file:../inner"}, "scripts": {"x": "sudo make $API_URL"}}`,
		"project/Cargo.toml":                  "[dependencies]\ne = { path = \"../e\" }\n# u = { path = \"../unused\" }\n[lib]\npath = \"inner/f\"\n",
		"project/requirements-dev.txt":        "-e ../f\n",
		"project/node_modules/p/package.json": `{"dependencies": {"u": "file:../../../unused"}}`,
		"project/node_modules/@scope/.keep":   "",
		"project/.env.example":                "DB_URL=\n",
		"project/Makefile":                    "# no sudo here\n",
	} {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(root, name), []byte(content), 0o644))
	}
	for name, target := range map[string]string{"node_modules/@scope/g": root + "/g", "shell": "/bin/sh", "near": "inner", "loop": "loop"} {
		require.NoError(t, os.Symlink(target, filepath.Join(project, name)))
	}
	needs := Find(project)
	assert.ElementsMatch(t, []Path{
		{"go.mod", "../a", "", root + "/a"}, {"go.mod", "../b", "", root + "/b"}, {"go.work", "../c", "", root + "/c"},
		{"web/package.json", "../../d", "dee", root + "/d"}, {"Cargo.toml", "../e", "", root + "/e"},
		{"requirements-dev.txt", "../f", "", root + "/f"}, {"node_modules/@scope/g", root + "/g", "g", root + "/g"},
	}, needs.Paths)
	assert.Equal(t, map[string]string{"API_URL": "web/package.json", "DB_URL": ".env.example"}, needs.Variables)
	assert.Equal(t, []string{"web/package.json"}, needs.Sudo)
}
