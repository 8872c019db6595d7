package gitindex_test

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/gitindex"
	"sandbox-mcp/test/testenv/gittest"
)

func TestGitReadsAnIndexWithAddedSkipBits(t *testing.T) {
	t.Parallel()
	selects := func(path string, _ bool) bool { return strings.HasPrefix(path, "k") }
	for name, form := range map[string]struct{ init, after string }{
		"version 2": {after: "true"},
		"version 3": {after: "git update-index --skip-worktree k12"},
		"version 4": {after: "git update-index --index-version 4"},
		"offsets":   {after: "git config index.threads 2; git update-index --force-write-index"},
		"sha256":    {init: "--object-format=sha256", after: "true"},
	} {
		dir := t.TempDir()
		gittest.Sh(t, dir, "git init -q "+form.init+"; touch a k k1 k12 k123 k1234 k12345 k123456 k1234567 z; git add .; "+form.after)
		data, err := os.ReadFile(dir + "/.git/index")
		require.NoError(t, err)
		marked := gitindex.WithSkipWorktree(data, selects)
		require.NoError(t, os.WriteFile(dir+"/.git/index", marked, 0o600))
		assert.Equal(t, []string{"a", "z"}, strings.Fields(gittest.Sh(t, dir, "rm a k* z; git fsck --no-dangling 2>/dev/null; git diff --name-only")), name)
		assert.Nil(t, gitindex.WithSkipWorktree(marked, selects), name)
		data[len(data)-1]++
		assert.Nil(t, gitindex.WithSkipWorktree(data, selects), name)
	}
}
