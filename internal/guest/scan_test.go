package guest_test

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
)

// scanAfterWriting writes files below root, and scans.
func scanAfterWriting(t *testing.T, session *wire.Session, root string, files map[string]string) *wire.Scanned {
	t.Helper()
	for path, content := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, path)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(root, path), []byte(content), 0o644))
	}
	scanned, err := wire.Scan(t.Context(), session, wire.ScanRequest{SendChanged: true, EnvFiles: &envfile.Query{}})
	require.NoError(t, err)
	t.Cleanup(scanned.Close)
	return scanned
}

func TestChangedFilesFollowTheScan(t *testing.T) {
	root := t.TempDir()
	session := guesttest.Start(t, root)
	scanAfterWriting(t, session, root, map[string]string{"old/same": "old/same"})
	for round, wanted := range [][]string{{"z", "a/b"}, {"a/b"}, {"a/b", "z"}, {"z", "old/same", "a/b"}} {
		version := strings.Repeat("+", round)
		files := map[string]string{"z": "z" + version, "a/b": "a/b" + version}
		scanned := scanAfterWriting(t, session, root, files)
		assert.Equal(t, []string{"z", "a/b"}, scanned.Sent)
		if round == 1 {
			require.NoError(t, scanned.Trees(t.Context(), []string{"old"}, func(listing tree.Tree) error {
				assert.True(t, listing.Find("same").Exists())
				return nil
			}))
		}
		files["old/same"] = "old/same"
		var visited []string
		require.NoError(t, scanned.Files(t.Context(), wanted, func(path string, _ tree.Entry, content io.Reader) error {
			data, err := io.ReadAll(content)
			assert.Equal(t, files[path], string(data))
			visited = append(visited, path)
			return err
		}))
		assert.Equal(t, wanted, visited)
	}

	// Files that the host leaves unread do not hold up the next scan.
	largest := strings.Repeat("x", wire.MaxSentBytes)
	assert.Equal(t, []string{"z"}, scanAfterWriting(t, session, root, map[string]string{"z": largest}).Sent)
	assert.Empty(t, scanAfterWriting(t, session, root, map[string]string{"z": largest + "x"}).Sent)
}

func TestAScanTellsWhetherEnvFilesChanged(t *testing.T) {
	root := t.TempDir()
	session := guesttest.Start(t, root)
	sum := func(files map[string]string) tree.Hash {
		scanned := scanAfterWriting(t, session, root, files)
		answer, err := wire.EnvFiles.Call(t.Context(), session, envfile.Query{})
		require.NoError(t, err)
		assert.Equal(t, envfile.Sum(answer), scanned.EnvFiles)
		return scanned.EnvFiles
	}
	none := sum(map[string]string{".gitignore": ".env\n"})
	first := sum(map[string]string{"app/.env": "API_TOKEN=first-4f9a8b7c6d5e\n"})
	assert.NotEqual(t, none, first)
	assert.Equal(t, first, sum(map[string]string{"other": "text"}))
	assert.NotEqual(t, first, sum(map[string]string{"app/.env": "API_TOKEN=other-4f9a8b7c6d5e\n"}))
}
