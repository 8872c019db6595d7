package store

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/store/lock"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/store/storetest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/fileid"
	"sandbox-mcp/test/testenv"
)

func identityOf(t *testing.T, s *Store) record.Identity {
	t.Helper()
	identity, err := s.readIdentity(t.Context())
	require.NoError(t, err)
	return identity
}

func nothing() error { return nil }

// copyOf copies a store's database as a backup and its restore would. The bucket stays the same.
func copyOf(t *testing.T, options Options) Options {
	t.Helper()
	dir := t.TempDir()
	if options.Database == "" {
		require.NoError(t, os.CopyFS(dir, os.DirFS(options.Dir)))
	} else {
		options.Database = storetest.Restored(t, options.Database)
	}
	options.Dir = dir
	return options
}

func embeddedWithBucket(tb testing.TB) Options {
	return Options{Dir: tb.TempDir(), Blobs: testenv.NeedEnv(tb, "TEST_BLOBS")}
}

func TestACopyAndItsOriginalLeaveEachOthersPacksAlone(t *testing.T) {
	t.Parallel()
	for name, fresh := range map[string]backend{"embedded": embeddedWithBucket, "shared": shared} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			options := fresh(t)
			original := open(t, options)
			both := save(t, original, "both", files{"a": large(1), "b": large(2)})
			dropped := save(t, original, "dropped", files{"a": large(3)})
			restored := open(t, copyOf(t, options))
			assert.True(t, identityOf(t, restored).Copy)
			assert.False(t, identityOf(t, original).Copy)

			// Neither waits for the other's locks.
			unlock, err := original.Records().Lock(t.Context(), "name", record.Exclusive)
			require.NoError(t, err)
			defer unlock()
			unlock, err = restored.Records().TryLock(t.Context(), "name", record.Exclusive)
			require.NoError(t, err)
			require.NotNil(t, unlock)

			ours, theirs := save(t, original, "new", files{"a": large(4)}), save(t, restored, "new", files{"a": large(5)})
			requireSaved(t, restored, both.ID, files{"a": large(1), "b": large(2)})
			deleteHistory(t, restored, "dropped")
			deleteHistory(t, restored, "both")
			part := save(t, restored, "part", files{"a": large(1)})
			before := packs(t, original)
			assert.Zero(t, gc(t, restored, GCOptions{}).Leftovers)
			assert.Zero(t, gc(t, original, GCOptions{}).Leftovers)
			assert.Equal(t, before, packs(t, original))
			requireSaved(t, original, dropped.ID, files{"a": large(3)})
			requireSaved(t, original, ours.ID, files{"a": large(4)})
			requireSaved(t, restored, theirs.ID, files{"a": large(5)})

			deleteHistory(t, restored, "new")
			gc(t, restored, GCOptions{})
			assert.Len(t, packs(t, original), len(before)-1, "a copy frees its own packs")
			assert.Empty(t, verify(t, original))

			require.ErrorIs(t, restored.TakeOver(t.Context(), false, nothing), errs.Conflict, "the original has just been in use")
			assert.True(t, identityOf(t, restored).Copy)
			restored.options.Now = func() time.Time { return time.Now().Add(inUseWithin) }
			require.NoError(t, restored.TakeOver(t.Context(), false, nothing))
			kept := save(t, restored, "kept", files{"a": large(6)})

			// The original comes back, and learns that it has been replaced before it deletes anything.
			deleteHistory(t, original, "both")
			gc(t, original, GCOptions{})
			assert.True(t, identityOf(t, original).Copy)
			assert.Equal(t, 2, gc(t, restored, GCOptions{}).Leftovers, "those of dropped and new")
			requireSaved(t, restored, part.ID, files{"a": large(1)})
			requireSaved(t, restored, kept.ID, files{"a": large(6)})
			assert.Empty(t, verify(t, restored))
		})
	}
}

func TestACopyOfFormat1IsTold(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		options := fresh(t)
		old := open(t, options)
		c := save(t, old, "t", files{"a": large(1)})
		if options.Database == "" && fileid.Of(options.Dir).Born == 0 {
			t.Skip("this file system keeps no time of birth")
		}
		tamper(t, old, `DELETE FROM records_2`)
		tamper(t, old, `UPDATE packs SET created = ?`, max(fileid.Of(old.filePath).Born, 1))
		backToFormat1(t, old)
		require.NoError(t, old.Close())
		// Files are born at the tick of a coarse clock.
		require.Eventually(t, func() bool { return fileid.Of(t.TempDir()).Born != fileid.Of(old.filePath).Born }, time.Minute, time.Millisecond)

		restored, original := open(t, copyOf(t, options)), open(t, options)
		assert.True(t, identityOf(t, restored).Copy)
		assert.True(t, identityOf(t, original).Owns(old.firstID))
		requireSaved(t, restored, c.ID, files{"a": large(1)})
		deleteHistory(t, original, "t")
		gc(t, original, GCOptions{})
		assert.Empty(t, packs(t, original))
	})
}

func TestAnUpgradeWaitsForOldReplicas(t *testing.T) {
	t.Parallel()
	options := shared(t)
	old := open(t, options)
	require.NoError(t, record.NewTable[string](old.Records(), "sandbox").Put(t.Context(), "ann", "scope/name", ""))
	backToFormat1(t, old)
	locks := lock.InPostgres(old.firstID, old.db.(*sqldb.Postgres).Connect)
	defer locks.Close()
	unlock, err := locks.Lock(t.Context(), "named/users/scope/name/ann", record.Shared)
	require.NoError(t, err)

	_, err = Open(t.Context(), options)
	require.ErrorContains(t, err, "earlier version is using it")
	assert.Equal(t, 1, formatOf(t, old))
	unlock()
	assert.Equal(t, 2, formatOf(t, open(t, options)))
}

func TestAnEmbeddedStoreKnowsItsPlace(t *testing.T) {
	t.Parallel()
	root := t.TempDir()
	here, there := filepath.Join(root, "here"), filepath.Join(root, "there")
	visit := func(dir string, look func(*Store)) record.Identity {
		s := open(t, Options{Dir: dir})
		defer s.Close()
		if look != nil {
			look(s)
		}
		return identityOf(t, s)
	}
	first := visit(here, nil)
	require.NoError(t, os.Rename(here, there))
	moved := visit(there, nil)
	assert.Equal(t, first.ID, moved.ID)

	if fileid.Of(root).Born != 0 {
		visit(here, func(s *Store) { assert.False(t, s.Replaces(t.Context(), first.Place), "it was only moved") })
		require.NoError(t, os.RemoveAll(here))
	}
	require.NoError(t, os.CopyFS(here, os.DirFS(there)))
	assert.True(t, visit(here, nil).Copy, "a copy at the former path")

	backup := copyOf(t, Options{Dir: there}).Dir
	require.NoError(t, os.RemoveAll(there))
	require.NoError(t, os.CopyFS(there, os.DirFS(backup)))
	assert.Equal(t, first.ID, visit(there, nil).ID, "a backup that was put back")

	require.NoError(t, os.RemoveAll(there))
	visit(there, func(s *Store) { assert.True(t, s.Replaces(t.Context(), moved.Place)) })
	visit(t.TempDir(), func(s *Store) { assert.False(t, s.Replaces(t.Context(), moved.Place)) })
}

func TestWhatIsTakenForACopy(t *testing.T) {
	t.Parallel()
	was := sqldb.Location{Tables: "tables", Instance: "run", Address: "db"}
	for name, c := range map[string]struct {
		here   sqldb.Location
		count  int64
		isCopy bool
	}{
		"another way to the same server":      {sqldb.Location{Tables: "tables", Instance: "run", Address: "pooler"}, 99, false},
		"a restart or failover":               {sqldb.Location{Tables: "tables", Instance: "next", Address: "db"}, 5, false},
		"a failover that lost a moment":       {sqldb.Location{Tables: "tables", Instance: "next", Address: "db"}, 6, false},
		"a physical copy":                     {sqldb.Location{Tables: "tables", Instance: "next", Address: "other"}, 5, true},
		"a physical copy at the same address": {sqldb.Location{Tables: "tables", Instance: "next", Address: "db"}, 7, true},
		"a dump":                              {sqldb.Location{Tables: "other", Instance: "run", Address: "db"}, 5, true},
	} {
		r := identityRecord{Identity: record.Identity{ID: "id"}, Tables: was.Tables, Instance: was.Instance, Addresses: []string{addressDigest(was)}, Count: 5}
		r.moveTo(c.here, mark{Count: c.count}, time.Now())
		assert.Equal(t, c.isCopy, r.Copy, name)
		assert.Equal(t, !c.isCopy, r.Owns("id"), name)
	}
}

func TestANewInstanceWaitsBeforeItCollects(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, embeddedWithBucket(t)), t.Context()
	save(t, s, "t", files{"a": large(1)})
	deleteHistory(t, s, "t")
	require.NoError(t, identityTable(s.Records()).Update(ctx, "", "", func(r *identityRecord) (*identityRecord, error) {
		r.Instance = "the one before"
		return r, nil
	}))
	collect := func() {
		require.NoError(t, s.Checkpoints("").Collect(ctx))
		_, err := s.Tidy(ctx, 0)
		require.NoError(t, err)
	}
	collect()
	assert.False(t, identityOf(t, s).Copy, "it cannot tell yet")
	assert.Len(t, packs(t, s), 1)

	s.options.Now = func() time.Time { return time.Now().Add(markPause) }
	collect()
	assert.Empty(t, packs(t, s))
}

// The relay is the address that a failover keeps.
func TestPhysicalCopiesAndFailover(t *testing.T) {
	t.Parallel()
	testenv.Slow(t)
	primary := storetest.NewCluster(t)
	options := Options{Dir: t.TempDir(), Database: primary.URL, Blobs: testenv.NeedEnv(t, "TEST_BLOBS")}
	address := storetest.RelayDatabase(t, &options.Database)
	original := open(t, options)
	first := identityOf(t, original)
	c := save(t, original, "t", files{"a": large(1)})

	elsewhere, stale := options, primary.Copy(false)
	elsewhere.Database = primary.Copy(false).URL
	restored := open(t, elsewhere)
	assert.True(t, identityOf(t, restored).Copy)
	deleteHistory(t, restored, "t")
	gc(t, restored, GCOptions{})
	requireSaved(t, open(t, options), c.ID, files{"a": large(1)})

	for minutes := range time.Duration(markSlack + 1) {
		original.options.Now = func() time.Time { return time.Now().Add(minutes * time.Minute) }
		require.NoError(t, original.Mark(t.Context()))
	}
	standby := primary.Copy(true)
	primary.Stop()
	standby.Promote()
	address.Redirect(standby.URL)
	require.Eventually(t, func() bool { return original.Ping(t.Context()) == nil }, time.Minute, time.Millisecond)
	assert.Equal(t, first, identityOf(t, original), "it goes on by itself")
	later := save(t, original, "later", files{"a": large(2)})
	deleteHistory(t, original, "t")
	assert.Equal(t, 1, gc(t, original, GCOptions{}).Packs)
	requireSaved(t, original, later.ID, files{"a": large(2)})

	before := slices.Sorted(maps.Keys(packs(t, original)))
	address.Redirect(stale.URL)
	assert.True(t, identityOf(t, open(t, options)).Copy, "it is behind the mark")
	assert.Equal(t, before, slices.Sorted(maps.Keys(packs(t, original))))
}
