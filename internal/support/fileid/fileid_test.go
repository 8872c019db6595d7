package fileid_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/fileid"
)

func TestFindFolder(t *testing.T) {
	for to, found := range map[string]bool{"src/old/renamed": true, "src/new/project": true, "archive/2024/project": true, ".trash/project": false} {
		root, err := filepath.EvalSymlinks(t.TempDir())
		require.NoError(t, err)
		from, to := filepath.Join(root, "src/old/project"), filepath.Join(root, to)
		require.NoError(t, os.MkdirAll(from, 0o700))
		require.NoError(t, os.MkdirAll(filepath.Dir(to), 0o700))
		id := fileid.Of(from)
		if id.Born == 0 {
			t.Skip("this file system keeps no time of birth")
		}
		require.NoError(t, os.Rename(from, to))
		require.NoError(t, os.Mkdir(from, 0o700))
		assert.False(t, id.IsAt(from))
		if !found {
			to = ""
		}
		assert.Equal(t, to, id.FindFolder(from))
	}
}
