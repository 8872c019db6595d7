package store

import (
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

func tamper(t *testing.T, s *Store, statement string, args ...any) {
	require.NoError(t, s.db.Write(t.Context(), sqldb.Relaxed, func(tx sqldb.Tx) error { return tx.Exec(t.Context(), statement, args...) }))
}

// rewrite edits the pack that holds an object. A nil result removes it.
func rewrite(t *testing.T, s *Store, id objectID, edit func(pack []byte, middle int64) []byte) {
	var (
		packID, middle int64
		name, data     []byte
	)
	_, err := s.db.Query(t.Context(), `SELECT p.id, p.name, p.data, o.start + o.length / 2 FROM objects o JOIN packs p ON p.id = o.pack WHERE o.id = ?`, id[:]).
		One(&packID, &name, &data, &middle)
	require.NoError(t, err)
	if name == nil {
		tamper(t, s, `UPDATE packs SET data = ? WHERE id = ?`, edit(data, middle), packID)
		return
	}
	r, err := s.bucket.Open(t.Context(), string(name), 0, 1<<30)
	require.NoError(t, err)
	defer r.Close()
	data, err = io.ReadAll(r)
	require.NoError(t, err)
	if data = edit(data, middle); data == nil {
		require.NoError(t, s.bucket.Remove(t.Context(), string(name)))
	} else {
		writePack(t, s, string(name), data)
	}
}

func flip(pack []byte, at int64) []byte { pack[at] ^= 1; return pack }

func affected(damage []Damage) (ids []string) {
	seen := map[string]bool{}
	for _, d := range damage {
		for _, id := range d.Checkpoints {
			if !seen[id] {
				seen[id], ids = true, append(ids, id)
			}
		}
	}
	return ids
}

func TestDamagedObjectsAreFoundRefusedAndHealed(t *testing.T) {
	testenv.Slow(t)
	onEachBackend(t, func(t *testing.T, fresh backend) {
		options := fresh(t)
		s := open(t, options)
		spoilers := map[string]func(objectID){
			"flipped":   func(id objectID) { rewrite(t, s, id, flip) },
			"cut":       func(id objectID) { rewrite(t, s, id, func(pack []byte, at int64) []byte { return pack[:at] }) },
			"no pack":   func(id objectID) { rewrite(t, s, id, func([]byte, int64) []byte { return nil }) },
			"no row":    func(id objectID) { tamper(t, s, `DELETE FROM objects WHERE id = ?`, id[:]) },
			"misplaced": func(id objectID) { tamper(t, s, `UPDATE objects SET start = -5 WHERE id = ?`, id[:]) },
		}
		seed := 0
		for name, spoil := range spoilers {
			for _, target := range []string{"inline blob", "packed blob", "tree"} {
				seed++
				content := files{"dir/file": noise(seed, 100)}
				if target == "packed blob" {
					content["dir/file"] = large(seed)
				}
				save(t, s, "t", files{"a": "before"})
				first, second := save(t, s, "t", content), save(t, s, "u", content)
				id := blobOf(content["dir/file"])
				if target == "tree" {
					dir, err := tree.Lookup(t.Context(), s.Checkpoints(""), first.Root, "dir")
					require.NoError(t, err)
					id = treeID(dir.Hash)
				}
				spoil(id)

				damage := verify(t, s)
				require.Equal(t, []string{first.ID, second.ID}, affected(damage), "%s %s", name, target)
				require.False(t, damage[0].Harmless && len(damage) == 1)
				reader := open(t, options)
				_, err := tryLoad(t, reader, first.ID)
				require.ErrorIs(t, err, errs.Corrupt)
				_, err = reader.GC(t.Context(), GCOptions{})
				require.ErrorIs(t, err, errs.Corrupt)
				b := begin(t, reader)
				has, err := b.HasTree(t.Context(), first.Root)
				require.NoError(t, err)
				require.False(t, has)
				b.Close()

				save(t, reader, "t", content)
				requireSaved(t, reader, first.ID, content)
				deleteHistory(t, reader, "t")
				deleteHistory(t, reader, "u")
				gc(t, reader, GCOptions{})
				reader.Close()
			}
		}
		require.Empty(t, verify(t, s))
	})
}

func TestAReadThatMeetsDamageLetsAnOpenBatchHealIt(t *testing.T) {
	t.Parallel()
	s := open(t, embedded(t))
	content, id := files{"a": large(1)}, blobOf(large(1))
	c := save(t, s, "t", content)
	rewrite(t, s, id, flip)
	b := begin(t, s)
	has := func() bool {
		_, ok, err := b.HasBlob(t.Context(), id.hash())
		require.NoError(t, err)
		return ok
	}
	require.True(t, has())
	require.ErrorIs(t, b.CheckBlob(t.Context(), id.hash()), errs.Corrupt)
	require.False(t, has())
	_, err := put(t, b, tree.Empty, content)
	require.NoError(t, err)
	whole, err := b.HasTree(t.Context(), c.Root)
	require.NoError(t, err)
	require.True(t, whole)
	require.NoError(t, b.Commit(t.Context()))
	require.True(t, has())
	requireSaved(t, s, c.ID, content)
}

func TestVerifyReports(t *testing.T) {
	t.Parallel()
	s := open(t, embedded(t))
	c, id := save(t, s, "t", files{"a/b/c": large(1)}), blobOf(large(1))
	objects := 4 + len(chunksOf(t, s, large(1)))
	rewrite(t, s, id, flip)
	report, err := s.Verify(t.Context())
	require.NoError(t, err)
	require.Equal(t, VerifyReport{Checkpoints: 1, Objects: objects, Bytes: report.Bytes, Damage: []Damage{{
		Kind: "blob", Subject: id.hash().String(), Problem: "a frame fails its checksum", Path: "a/b/c", Checkpoints: []string{c.ID},
	}}}, report)

	rewrite(t, s, id, flip)
	require.Empty(t, verify(t, s))
	marks, err := s.forTenant("").knownDamage(t.Context(), s.db)
	require.NoError(t, err)
	require.Empty(t, marks, "a pack that was put back counts again")

	rewrite(t, s, id, flip)
	deleteHistory(t, s, "t")
	require.True(t, verify(t, s)[0].Harmless)
	gc(t, s, GCOptions{})
	require.Empty(t, verify(t, s))
}

func TestDamagedRows(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		s := open(t, fresh(t))
		for _, c := range []struct {
			statement string
			target    int
		}{
			{`DELETE FROM checkpoints WHERE id = ?`, 0},
			{`DELETE FROM checkpoints WHERE id = ?`, 1},
			{`DELETE FROM checkpoints WHERE id = ?`, 2},
			{`UPDATE checkpoints SET body = substr(body, 2) WHERE id = ?`, 2},
			{`UPDATE checkpoints SET label = id WHERE id = ?`, 1},
			{`UPDATE checkpoints SET seq = 99 WHERE id = ?`, 0},
			{`DELETE FROM threads WHERE head = ?`, 2},
		} {
			ids := []string{save(t, s, "t", nil).ID, save(t, s, "t", nil).ID, save(t, s, "t", nil).ID}
			tamper(t, s, c.statement, ids[c.target])
			require.Contains(t, affected(verify(t, s)), ids[c.target], c.statement)
			if head, err := s.Checkpoints("").Head(t.Context(), "t"); head != nil {
				require.Equal(t, ids[2], head.ID)
			} else if err != nil {
				require.ErrorIs(t, err, errs.Corrupt)
			}
			_, err := s.GC(t.Context(), GCOptions{})
			require.ErrorIs(t, err, errs.Corrupt)
			deleteHistory(t, s, "t")
			require.Empty(t, verify(t, s))
		}
	})
}

func TestDamagedPinsRecordsAndAuditEntries(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, embedded(t)), t.Context()
	table := record.NewTable[string](s.Records(), "kind")
	require.NoError(t, table.Put(ctx, "", "bad", "x"))
	require.NoError(t, s.Checkpoints("").Pin(ctx, "pin", []tree.Hash{tree.Empty}, nil))
	require.NoError(t, s.Audit().Append(ctx, audit.Entry{Subject: "x"}))
	for _, name := range []string{"records_2", "pins_2", "audit"} {
		tamper(t, s, `UPDATE `+name+` SET body = substr(body, 2)`)
	}
	require.NoError(t, table.Put(ctx, "", "good", "y"))
	require.True(t, identityOf(t, s).Copy, "a store that has lost its identity deletes nothing of another's")
	require.Len(t, verify(t, s), 3)

	_, err := s.Checkpoints("").Pinned(ctx, "pin")
	require.ErrorIs(t, err, errs.Corrupt)
	_, err = table.Get(ctx, "", "bad")
	require.ErrorIs(t, err, errs.Corrupt)
	require.ErrorIs(t, table.Update(ctx, "", "bad", func(old *string) (*string, error) { return old, nil }), errs.Corrupt)
	list, err := table.List(ctx, "", "")
	require.ErrorIs(t, err, errs.Corrupt)
	require.Equal(t, []string{"y"}, list)
	entries, err := s.Audit().List(ctx, audit.Filter{})
	require.NoError(t, err)
	require.Contains(t, entries[0].Detail, "damaged")

	require.NoError(t, table.Delete(ctx, "", "bad"))
	require.NoError(t, s.Checkpoints("").Pin(ctx, "pin", nil, nil))
	gc(t, s, GCOptions{})
}

// Whichever page is lost, the store refuses to open, or reports damage, or has lost nothing.
func TestEachPageOfTheDatabaseIsDamaged(t *testing.T) {
	t.Parallel()
	const page = 4096
	options, content := embedded(t), files{"a": noise(1, 3*page), "b": "text"}
	s := open(t, options)
	c := save(t, s, "t", content)
	require.NoError(t, s.Close())
	path := filepath.Join(options.Dir, "store", "store.db")
	whole, err := os.ReadFile(path)
	require.NoError(t, err)
	for start := 0; start < len(whole); start += page {
		spoiled := append([]byte{}, whole...)
		copy(spoiled[start:], noise(start, page))
		require.NoError(t, os.WriteFile(path, spoiled, 0o600))
		s, err := Open(t.Context(), options)
		if err != nil {
			require.ErrorIs(t, err, errs.Corrupt)
			continue
		}
		damage := verify(t, s)
		if _, err := tryLoad(t, s, c.ID); err == nil {
			requireSaved(t, s, c.ID, content)
		} else {
			require.ErrorIs(t, err, errs.Corrupt)
			require.NotEmpty(t, damage)
		}
		s.Close()
	}
}

func TestALostDatabaseIsNoticedAndItsPacksAreLeft(t *testing.T) {
	t.Parallel()
	options := embedded(t)
	s := open(t, options)
	save(t, s, "t", files{"a": large(1)})
	require.NoError(t, s.Close())
	require.NoError(t, os.Truncate(filepath.Join(options.Dir, "store", "store.db"), 0))
	successor := open(t, options)
	require.Len(t, verify(t, successor), 1)
	gc(t, successor, GCOptions{})
	require.Len(t, packs(t, s), 1)
}
