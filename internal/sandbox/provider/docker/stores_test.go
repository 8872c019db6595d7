package docker

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/docker/docker/api/types/container"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/fileid"
	"sandbox-mcp/test/e2e"
)

const persistent = inDocker + "lifecycle: {policy: persistent}"

// withState returns the same project and configuration with another state folder.
func withState(t *testing.T, w *e2e.World, name string) *e2e.World {
	t.Helper()
	other := *w
	other.State = filepath.Join(w.Root, name)
	other.Flags = append(slices.Clone(w.Flags), "--state-dir", other.State)
	t.Cleanup(func() { other.Try("rm", "--force") })
	return &other
}

// storeToAdopt returns the id in the command that ls suggests.
func storeToAdopt(t *testing.T, w *e2e.World) string {
	t.Helper()
	listed := w.Run("ls", "--json")
	found := regexp.MustCompile(`adopt --store (\w+)`).FindStringSubmatch(listed)
	require.NotNil(t, found, listed)
	return found[1]
}

func TestTwoStoresShareAnEngine(t *testing.T) {
	one := newWorld(t, persistent)
	two := withState(t, one, "two")
	one.Run("exec", "--", "echo one | tee work > /tmp/outside")
	assert.NotContains(t, two.Run("ls", "--json"), keyOf(one))
	two.Run("gc", "--grace", "0s")
	assert.NotZero(t, two.Try("rm", "--force").Code)
	assert.Contains(t, two.Try("exec", "--", "test ! -e work && echo two > work").Stderr, "Another store has")
	guestVolumeOf := func(w *e2e.World) string {
		c, err := open(t, Options{}).api.ContainerInspect(t.Context(), containerName(keyOf(w)))
		require.NoError(t, err)
		return c.Mounts[slices.IndexFunc(c.Mounts, func(m container.MountPoint) bool { return m.Destination == guestFolder })].Name
	}
	assert.NotEqual(t, guestVolumeOf(one), guestVolumeOf(two), "an upgrade of one store would replace the other's guest")
	two.Run("stop")
	assert.Equal(t, "one\none\n", one.Run("exec", "--", "cat work /tmp/outside"))

	key, id := keyOf(one), storeToAdopt(t, two)
	assert.Contains(t, two.Try("adopt", "--store", "mistyped").Stderr, "has no environment")
	adopted := regexp.MustCompile(`default-\w+`).FindString(two.Run("adopt", "--store", id))
	assertNothingLeft(t, open(t, Options{}), key)
	assert.Equal(t, "one\n", two.Run("exec", "--sandbox", adopted, "--", "cat work"))
	two.Run("rm", "--force", "--sandbox", adopted)
	assert.Equal(t, "two\n", two.Run("exec", "--", "cat work"))
}

func TestAStateFolderThatIsMovedCopiedOrLost(t *testing.T) {
	first := newWorld(t, persistent)
	first.Run("exec", "--", "echo first | tee work > /tmp/outside")
	key := keyOf(first)

	copied := withState(t, first, "copied")
	require.NoError(t, os.CopyFS(filepath.Join(copied.State, "store"), os.DirFS(filepath.Join(first.State, "store"))))
	assert.Equal(t, "first\n", copied.Run("exec", "--", "cat work; test ! -e /tmp/outside && echo copied > work"))
	copied.Run("rm", "--force")
	copied.Run("gc", "--grace", "0s")

	moved := withState(t, first, "moved")
	require.NoError(t, os.Rename(first.State, moved.State))
	assert.Equal(t, "first\nfirst\n", moved.Run("exec", "--", "cat work /tmp/outside"))
	if fileid.Of(moved.State).Born != 0 {
		assert.NotContains(t, first.Run("ls", "--json"), key, "a new store in the old place leaves it alone")
	}

	require.NoError(t, os.RemoveAll(moved.State))
	require.NoError(t, os.RemoveAll(first.State))
	assert.Equal(t, key, keyOf(first))
	assert.Equal(t, "first\nfirst\n", first.Run("exec", "--", "cat work /tmp/outside"))
}
