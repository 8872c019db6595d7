package e2e_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/e2e"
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
	w := world(t)
	w.Put("a.txt", "one\n")
	c := w.Serve()
	c.Sh("echo kept > b.txt")
	require.NoError(t, os.RemoveAll(filepath.Join(w.State, "native")))
	result := c.Exec("cat a.txt b.txt")
	assert.Equal(t, "one\nkept\n", result.Stdout)
	assert.Contains(t, result.Text, "rebuilt")

	// The last checkpoint of a run must not take the missing files for the agent's work.
	require.NoError(t, os.RemoveAll(filepath.Join(w.State, "native")))
	c.Process.Close()
	assert.Equal(t, map[string]string{"b.txt": "added"}, w.Serve().Call("diff", nil).Changes())
}
