package store

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/support/errs"
)

type clock struct{ elapsed atomic.Int64 }

func (c *clock) now() time.Time          { return time.Unix(2e9, c.elapsed.Load()) }
func (c *clock) advance(d time.Duration) { c.elapsed.Add(int64(d)) }

func openWithClock(t *testing.T, options Options) (*Store, *clock) {
	c := &clock{}
	options.Now = c.now
	return open(t, options), c
}

func writePack(t *testing.T, s *Store, name string, content []byte) {
	require.NoError(t, s.bucket.Remove(t.Context(), name))
	draft, err := s.bucket.Create(name)
	require.NoError(t, err)
	defer draft.Close()
	_, err = draft.WriteAt(content, 0)
	require.NoError(t, err)
	require.NoError(t, draft.Seal(t.Context(), int64(len(content))))
}

func diskUse(t *testing.T, s *Store) int64 {
	used, err := s.DiskUse(t.Context())
	require.NoError(t, err)
	return used
}

func TestGCKeepsWhatIsReachable(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		s := open(t, fresh(t))
		ctx, v := t.Context(), s.Checkpoints("")
		save(t, s, "old", files{"file": large(1), "base": "b", "artifact": "a", "pinned": "p", "garbage": large(2)})
		b := begin(t, s)
		c := checkpoint.Checkpoint{ID: "c", History: "t", CreatedAt: time.Now(), Reason: checkpoint.Named}
		c.Root, _ = put(t, b, tree.Empty, files{"d/file": large(1)})
		c.Base, _ = put(t, b, tree.Empty, files{"base": "b"})
		c.Artifacts = []checkpoint.Artifact{{BlobKey: checkpoint.ArtifactKey(blobOf("a").hash())}}
		pinned, _ := put(t, b, tree.Empty, files{"pinned": "p"})
		l, err := v.AcquireWriter(ctx, "t")
		require.NoError(t, err)
		require.NoError(t, v.Append(ctx, c, "", l, b))
		require.NoError(t, v.Pin(ctx, "pin", []tree.Hash{pinned, {}}, nil))
		b.Close()
		deleteHistory(t, s, "old")
		writePack(t, s, s.forTenant("gone").tag()+"-crashed.pack", []byte("half a pack"))
		writePack(t, s, "notes.txt", []byte("not ours"))

		before := packs(t, s)
		planned := gc(t, s, GCOptions{DryRun: true})
		require.Equal(t, before, packs(t, s))
		require.NoError(t, v.CheckBlob(ctx, blobOf(large(2)).hash()))
		require.Equal(t, GCReport{DryRun: true, Objects: 2 + len(chunksOf(t, s, large(2))), Packs: 1, Leftovers: 1, FreedBytes: planned.FreedBytes}, planned)
		require.InDelta(t, len(large(2)), planned.FreedBytes, 1000)
		planned.DryRun = false
		require.Equal(t, planned, gc(t, s, GCOptions{}))

		require.Len(t, packs(t, s), 2)
		require.Contains(t, packs(t, s), "notes.txt")
		require.ErrorIs(t, v.CheckBlob(ctx, blobOf(large(2)).hash()), errs.Corrupt)
		for _, content := range []string{large(1), "a", "b", "p"} {
			require.NoError(t, v.CheckBlob(ctx, blobOf(content).hash()))
		}
		require.Equal(t, GCReport{}, gc(t, s, GCOptions{}))
		require.Positive(t, diskUse(t, s))
	})
}

func TestGraceKeepsAllBeneathAYoungTree(t *testing.T) {
	t.Parallel()
	s, clock := openWithClock(t, embedded(t))
	save(t, s, "t", files{"old": "old", "older": "older"})
	clock.advance(2 * time.Hour)
	save(t, s, "t", files{"old": "old", "young": "young"})
	deleteHistory(t, s, "t")
	require.Equal(t, 2, gc(t, s, GCOptions{Grace: time.Hour}).Objects)
	require.NoError(t, s.Checkpoints("").CheckBlob(t.Context(), blobOf("old").hash()))
	clock.advance(2 * time.Hour)
	require.Equal(t, 3, gc(t, s, GCOptions{Grace: time.Hour}).Objects)
	_, err := s.GC(t.Context(), GCOptions{Grace: -1})
	require.ErrorIs(t, err, errs.InvalidArgument)
}

func TestGCWaitsForABatch(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		options := fresh(t)
		s, collector := open(t, options), open(t, options)
		root := save(t, s, "old", files{"a": "1"}).Root
		b := begin(t, s)
		deleteHistory(t, s, "old")
		_, err := b.PutBytes(t.Context(), []byte(noise(1, 2<<20)))
		require.NoError(t, err)

		brief, cancel := context.WithTimeout(t.Context(), 2*drainTimeout)
		defer cancel()
		_, err = collector.GC(brief, GCOptions{})
		require.ErrorIs(t, err, context.DeadlineExceeded)

		done := make(chan error)
		go func() { _, err := collector.GC(t.Context(), GCOptions{}); done <- err }()
		begin(t, s).Close()
		require.NoError(t, s.Checkpoints("").Pin(t.Context(), "p", []tree.Hash{root}, b))
		b.Close()
		require.NoError(t, <-done)
		require.Empty(t, verify(t, s))
	})
}

func TestABatchThatLostItsLockCannotCommitAfterASweep(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		s := open(t, fresh(t))
		save(t, s, "old", files{"a": "1"})
		deleteHistory(t, s, "old")
		b := begin(t, s)
		_, err := put(t, b, tree.Empty, files{"relies on it": "1"})
		require.NoError(t, err)
		b.(*batch).unlock()
		gc(t, s, GCOptions{})
		require.ErrorIs(t, b.Commit(t.Context()), errs.Unavailable)
	})
}

func TestAReaderFollowsAnObjectThatMoves(t *testing.T) {
	t.Parallel()
	options := embedded(t)
	s, collector := open(t, options), open(t, options)
	save(t, s, "old", files{"a": large(1), "b": "garbage"})
	c := save(t, s, "t", files{"a": large(1)})
	deleteHistory(t, s, "old")
	moved := 0
	defer intercept(s, func(step string) error {
		if step == "read pack" {
			moved += gc(t, collector, GCOptions{}).Packs
		}
		return nil
	})()
	requireSaved(t, s, c.ID, files{"a": large(1)})
	require.Equal(t, 1, moved)
}

func TestGCShrinksTheDatabase(t *testing.T) {
	t.Parallel()
	s := open(t, embedded(t))
	const size = pack.MaxInline - 1000
	var last checkpoint.Checkpoint
	for i := range maxInlineTotal/size + 2 {
		last = save(t, s, "t", files{"a": noise(i, size)})
	}
	require.Empty(t, packs(t, s))
	used, err := s.HistoryUse(t.Context(), "", "t")
	require.NoError(t, err)
	require.InEpsilon(t, maxInlineTotal, used, 0.2)

	gc(t, s, GCOptions{})
	require.Len(t, packs(t, s), 1, "inline packs move out")
	require.InEpsilon(t, used, diskUse(t, s), 0.1)
	requireSaved(t, s, last.ID, files{"a": noise(maxInlineTotal/size+1, size)})
	deleteHistory(t, s, "t")
	gc(t, s, GCOptions{})
	require.Less(t, diskUse(t, s), int64(256<<10))
}

func TestTidy(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		s, clock := openWithClock(t, fresh(t))
		tidy := func(after time.Duration) GCReport {
			clock.advance(after)
			report, err := s.Tidy(t.Context(), time.Minute)
			require.NoError(t, err)
			return report
		}
		save(t, s, "old", files{"a": large(1), "b": "a little garbage"})
		save(t, s, "old", files{"a": large(2)})
		c := save(t, s, "t", files{"a": large(1)})
		deleteHistory(t, s, "old")
		garbage := 4 + len(chunksOf(t, s, large(2)))
		require.Zero(t, tidy(tidyInterval/2), "too soon")
		b := begin(t, s)
		require.Zero(t, tidy(tidyInterval), "busy")
		b.Close()
		require.Zero(t, tidy(0), "just tried")
		// One attempt can run out of its time.
		var report GCReport
		for range 20 {
			if report = tidy(tidyInterval); report.Objects > 0 {
				break
			}
		}
		require.Equal(t, garbage, report.Objects)
		require.Equal(t, 1, report.Packs, "a pack with little garbage stays")
		requireSaved(t, s, c.ID, files{"a": large(1)})
	})
}

func TestTidyRefusesDamage(t *testing.T) {
	t.Parallel()
	for _, statement := range []string{
		`UPDATE packs SET name = x'78' WHERE name IS NOT NULL`,
		`DELETE FROM packs WHERE name IS NOT NULL`,
		`UPDATE packs SET data = zeroblob(size) WHERE name IS NULL`,
		`DELETE FROM objects WHERE size > 100000`,
		`DELETE FROM checkpoints`,
		`INSERT INTO damaged SELECT tenant, id FROM objects`,
	} {
		s, clock := openWithClock(t, embedded(t))
		b := begin(t, s)
		_, err := b.PutBytes(t.Context(), []byte(large(1)))
		require.NoError(t, err)
		require.NoError(t, b.Commit(t.Context()))
		b.Close()
		save(t, s, "t", files{"a": large(1)})
		tamper(t, s, statement)
		clock.advance(tidyInterval)
		_, err = s.Tidy(t.Context(), 0)
		require.ErrorIs(t, err, errs.Corrupt, statement)
		require.Len(t, packs(t, s), 1)
	}
}

func TestSmallEditsAddLittle(t *testing.T) {
	t.Parallel()
	s := open(t, embedded(t))
	c := save(t, s, "t", files{"large": noise(1, 2<<20)})
	before := diskUse(t, s)
	for i := range 200 {
		var err error
		c, err = trySave(t, s, "t", c.Root, files{"small": strings.Repeat(fmt.Sprint(i), 10)})
		require.NoError(t, err)
	}
	require.Less(t, diskUse(t, s)-before, int64(6<<20))
}
