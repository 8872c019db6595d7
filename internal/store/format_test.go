package store

import (
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

// The folders in testdata were written by the first release of each format. They must never be regenerated.

func fixtureFiles() files {
	return files{"dir/small": "text", "long": strings.Repeat("line\n", 100_000)}
}

// readFixture checks what every fixture holds, and returns its labelled checkpoint.
func readFixture(t *testing.T, folder string, chunked bool) *checkpoint.Checkpoint {
	t.Helper()
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(folder)))
	s := open(t, Options{Dir: dir})
	require.Equal(t, formatVersion, formatOf(t, s))
	require.Empty(t, verify(t, s))
	c, err := s.Checkpoints("").Labelled(t.Context(), "t", "label")
	require.NoError(t, err)
	require.Equal(t, "note", c.Conversation[0].Content)
	require.NoError(t, s.Checkpoints("").CheckBlob(t.Context(), blobOf("artifact").hash()))
	chunks, err := s.forTenant("").readChunks(t.Context(), s.bucket, blobOf(fixtureFiles()["long"]))
	require.NoError(t, err)
	require.Equal(t, chunked, chunks != nil)
	requireSaved(t, s, c.ID, fixtureFiles())
	requireRecord(t, s)
	entries, err := s.Audit().List(t.Context(), audit.Filter{})
	require.NoError(t, err)
	require.Equal(t, "ls", entries[0].Subject)
	save(t, s, "t", contentFor(1))
	gc(t, s, GCOptions{})
	requireSaved(t, s, c.ID, fixtureFiles())
	return c
}

func putRecord(t *testing.T, s *Store) {
	t.Helper()
	require.NoError(t, record.NewTable[string](s.Records(), "kind").Put(t.Context(), "ann", "id", "value"))
}

func requireRecord(t *testing.T, s *Store) {
	t.Helper()
	value, err := record.NewTable[string](s.Records(), "kind").Get(t.Context(), "ann", "id")
	require.NoError(t, err)
	require.Equal(t, new("value"), value)
}

func formatOf(t *testing.T, s *Store) (format int) {
	t.Helper()
	_, err := s.db.Query(t.Context(), `SELECT format FROM meta`).One(&format)
	require.NoError(t, err)
	return format
}

// backToFormat1 gives a store the tables of format 1.
func backToFormat1(t *testing.T, s *Store) {
	t.Helper()
	tamper(t, s, `ALTER TABLE records_2 RENAME TO records`)
	tamper(t, s, `ALTER TABLE pins_2 RENAME TO pins`)
	tamper(t, s, `UPDATE meta SET format = 1`)
}

func TestFormat1IsRead(t *testing.T) {
	t.Parallel()
	readFixture(t, "testdata/format1", false)
}

func TestFormat2IsRead(t *testing.T) {
	t.Parallel()
	const folder = "testdata/format2"
	want := checkpoint.Checkpoint{
		ID: "fixture", History: "t", CreatedAt: time.Unix(1e9, 0).UTC(), Reason: checkpoint.ForkRoot, Label: "label",
		Conversation: []checkpoint.Message{{Role: "user", Content: "note"}},
		Rewound:      "rewound", Background: []string{"long"}, Shared: true, Applies: 3,
		Forks: []checkpoint.ForkPoint{{ID: "fixture", Parent: "parent", Source: "source", At: 1, Applies: 2}},
	}
	if os.Getenv("SANDBOX_MCP_WRITE_FIXTURE") != "" {
		writeFixture(t, folder, want)
	}
	got := readFixture(t, folder, true)
	want.Root, want.Base = got.Root, got.Base
	require.Equal(t, want, *got)
}

func writeFixture(t *testing.T, folder string, c checkpoint.Checkpoint) {
	t.Helper()
	require.NoDirExists(t, folder)
	s := open(t, Options{Dir: folder})
	v, b := s.Checkpoints(""), begin(t, s)
	lease, err := v.AwaitWriter(t.Context(), c.History)
	require.NoError(t, err)
	c.Root, err = put(t, b, tree.Empty, fixtureFiles())
	require.NoError(t, err)
	pinned, err := put(t, b, tree.Empty, files{"pinned": "artifact"})
	require.NoError(t, err)
	require.NoError(t, v.Append(t.Context(), c, "", lease, b))
	require.NoError(t, v.Pin(t.Context(), "pin", []tree.Hash{pinned}, nil))
	lease.Release()
	require.NoError(t, b.Close())
	putRecord(t, s)
	require.NoError(t, s.Audit().Append(t.Context(), audit.Entry{Subject: "ls"}))
	require.NoError(t, s.Close())
}

func TestFormat1IsUpgradedBesideOtherProcesses(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		options := fresh(t)
		old := open(t, options)
		c := save(t, old, "t", fixtureFiles())
		putRecord(t, old)
		backToFormat1(t, old)
		readAsOld := func(table string) error {
			_, err := old.db.Query(t.Context(), `SELECT COUNT(*) FROM `+table).One(new(int))
			return err
		}
		require.NoError(t, readAsOld("records"))

		var starts sync.WaitGroup
		for range 6 {
			starts.Go(func() {
				s, err := Open(t.Context(), options)
				if assert.NoError(t, err) {
					assert.NoError(t, s.Close())
				}
			})
		}
		starts.Wait()
		require.Equal(t, 2, formatOf(t, old))
		unavailable(t, readAsOld("records"))
		unavailable(t, readAsOld("pins")) // Or its garbage collection would delete chunks.
		s := open(t, options)
		requireSaved(t, s, c.ID, fixtureFiles())
		requireRecord(t, s)
		require.Empty(t, verify(t, s))
	})
}

func TestAnUpgradeThatFailsChangesNothing(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		options := fresh(t)
		old := open(t, options)
		putRecord(t, old)
		backToFormat1(t, old)
		tamper(t, old, `CREATE TABLE records_2 (obstacle INTEGER)`)
		_, err := Open(t.Context(), options)
		unavailable(t, err)
		require.Equal(t, 1, formatOf(t, old))
		tamper(t, old, `DROP TABLE records_2`)
		requireRecord(t, open(t, options))
	})
}

func TestANewerFormatIsRefused(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		options := fresh(t)
		s := open(t, options)
		require.NoError(t, s.Ping(t.Context()))
		tamper(t, s, `UPDATE meta SET format = 3`)
		_, err := Open(t.Context(), options)
		unavailable(t, err)
		require.ErrorContains(t, err, "format version 3")
		require.ErrorContains(t, s.Ping(t.Context()), "upgrade")
		tamper(t, s, `DELETE FROM meta`)
		_, err = Open(t.Context(), options)
		require.ErrorIs(t, err, errs.Corrupt)
	})
}
