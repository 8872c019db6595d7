package e2e_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

func TestAServerOutlivesItsStateFolder(t *testing.T) {
	w := world(t)
	w.Configure(e2e.OpenPolicy)
	w.Put("a.txt", "one\n")
	c := w.Serve()
	for _, madeAgain := range []bool{false, true} {
		c.Sh("echo lost > b.txt")
		require.NoError(t, os.RemoveAll(w.State))
		if madeAgain {
			w.Run("exec", "--", "true")
		}
		result := c.Exec("ls")
		assert.Equal(t, "a.txt\n", result.Stdout)
		assert.Contains(t, result.Text, w.State+" was deleted")
		assert.NotContains(t, c.Exec("true").Text, "deleted")
	}
	c.Sh("echo two > a.txt")
	w.Run("apply")
	assert.Equal(t, "two\n", w.Get("a.txt"))
	w.Run("verify")
}

func TestASandboxWhoseFolderIsDeletedComesBack(t *testing.T) {
	for _, provider := range []string{"native", "local"} {
		t.Run(provider, func(t *testing.T) { testADeletedEnvironmentIsRebuilt(t, provider) })
	}
}

func testADeletedEnvironmentIsRebuilt(t *testing.T, provider string) {
	w := world(t)
	w.Configure(e2e.OpenPolicy + "\nprovider: " + provider + "\n")
	w.Put("a.txt", "one\n")
	c := w.Serve()
	c.Sh("echo kept > b.txt")
	require.NoError(t, os.RemoveAll(filepath.Join(w.State, provider)))
	result := c.Exec("cat a.txt b.txt")
	assert.Equal(t, "one\nkept\n", result.Stdout)
	assert.Contains(t, result.Text, "rebuilt")

	// The last checkpoint of a run must not take the missing files for the agent's work.
	require.NoError(t, os.RemoveAll(filepath.Join(w.State, provider)))
	c.Process.Close()
	assert.Equal(t, map[string]string{"b.txt": "added"}, w.Serve().Call("diff", nil).Changes())
}

func TestGeneratedFilesThatAPowerCutEmptiedAreWrittenAgain(t *testing.T) {
	w := world(t)
	w.Env = append(w.Env, "NPM_CONFIG_REGISTRY=https://npm.example/")
	const show = "cat ~/.gitconfig ~/.npmrc"
	want := w.Run("exec", "--", "git config --global alias.mine status; "+show)
	require.Contains(t, want, "npm.example")
	w.Run("stop")
	assert.Equal(t, want, w.Run("exec", "--", show), "a file with content stays")

	w.Run("exec", "--", ": > ~/.gitconfig; head -c 5 /dev/zero > ~/.npmrc")
	w.Run("stop")
	labels := filepath.Join(w.State, "native", strings.TrimSpace(w.Run("key")), "labels")
	require.NoError(t, os.Truncate(labels, 0))
	again := w.Run("exec", "--", show)
	assert.Contains(t, again, "excludesfile")
	assert.Contains(t, again, "npm.example")
	written, err := os.ReadFile(labels)
	require.NoError(t, err)
	assert.Contains(t, string(written), "default")
}
