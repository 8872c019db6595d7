package sqldb

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/errs"
)

func TestCommitsLostWithADamagedLogAreNamed(t *testing.T) {
	dir := t.TempDir()
	db, err := OpenSQLite(filepath.Join(dir, "db"))
	require.NoError(t, err)
	defer db.Close()
	require.NoError(t, db.Create(t.Context(), "CREATE TABLE t (n INTEGER)", func(Tx) error { return nil }))
	for range 5 {
		require.NoError(t, db.Write(t.Context(), Synced, func(tx Tx) error { return tx.Exec(t.Context(), "INSERT INTO t VALUES (1)") }))
	}
	crashed := func() string {
		to := t.TempDir()
		require.NoError(t, os.CopyFS(to, os.DirFS(dir)))
		return filepath.Join(to, "db")
	}
	opens := func(path string) {
		db, err := OpenSQLite(path)
		require.NoError(t, err)
		require.NoError(t, db.Close())
	}
	opens(crashed())

	path := crashed()
	log, err := os.ReadFile(path + "-wal")
	require.NoError(t, err)
	log[len(log)-10_000] ^= 1
	require.NoError(t, os.WriteFile(path+"-wal", log, 0o600))
	_, err = OpenSQLite(path)
	require.ErrorIs(t, err, errs.Corrupt)
	require.ErrorContains(t, err, "lost its newest commits")

	require.NoError(t, os.Remove(path+markSuffix))
	opens(path)
}
