package store

import (
	"bytes"
	"database/sql"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/support/errs"
)

func historyUse(t *testing.T, s *Store, history string) int {
	t.Helper()
	size, err := s.HistoryUse(t.Context(), "", history)
	require.NoError(t, err)
	return int(size)
}

func chunksOf(t *testing.T, s *Store, content string) []tree.Hash {
	t.Helper()
	chunks, err := s.forTenant("").readChunks(t.Context(), s.bucket, blobOf(content))
	require.NoError(t, err)
	return chunks
}

func TestASmallChangeToALargeFileStoresLittle(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		s := open(t, fresh(t))
		const size = (chunksPerQuery + 40) * normalChunk
		first := noise(1, size)
		save(t, s, "first", files{"file": first})
		require.InEpsilon(t, size, historyUse(t, s, "first"), 0.01)
		versions := map[string]string{
			"overwritten": first[:size/2] + "x" + first[size/2+1:],
			"inserted":    first[:100] + "new" + first[100:],
			"cut":         first[:size/3] + first[size/3+12345:],
			"appended":    first + "more",
		}
		saved := map[string]string{}
		for name, content := range versions {
			saved[name] = save(t, s, name, files{"file": content}).ID
			require.Less(t, historyUse(t, s, name), size/20, name)
		}

		// The chunks outlive the version that stored them, and move to a new pack.
		deleteHistory(t, s, "first")
		require.Less(t, gc(t, s, GCOptions{}).FreedBytes, int64(maxChunk))
		for name, content := range versions {
			requireSaved(t, s, saved[name], files{"file": content})
			deleteHistory(t, s, name)
		}
		require.Greater(t, gc(t, s, GCOptions{}).FreedBytes, int64(size))
		require.Empty(t, packs(t, s))
	})
}

func TestAChangedRowOfADatabaseStoresLittle(t *testing.T) {
	t.Parallel()
	s, path := open(t, embedded(t)), filepath.Join(t.TempDir(), "dev.db")
	db, err := sql.Open("sqlite", path)
	require.NoError(t, err)
	defer db.Close()
	saveAfter := func(history, statement string) {
		_, err := db.ExecContext(t.Context(), statement)
		require.NoError(t, err)
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		save(t, s, history, files{"dev.db": string(content)})
	}
	saveAfter("before", `CREATE TABLE notes AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 8000)
		SELECT i, randomblob(900) AS body FROM n`)
	saveAfter("after", `UPDATE notes SET body = 'changed' WHERE i = 4000`)
	require.Less(t, historyUse(t, s, "after"), historyUse(t, s, "before")/10)
}

func TestBlobsAroundTheSizesOfChunks(t *testing.T) {
	t.Parallel()
	s := open(t, embedded(t))
	content := files{}
	for _, size := range []int{maxChunk, pack.FrameSize - 1, pack.FrameSize, pack.FrameSize + 1, 2 * maxChunk, 10*maxChunk + 1} {
		content["zeros"+strconv.Itoa(size)], content["noise"+strconv.Itoa(size)] = strings.Repeat("\x00", size), noise(1, size)
	}
	b := begin(t, s)
	for name, text := range content {
		hash, size, err := b.PutBlob(t.Context(), iotest.DataErrReader(strings.NewReader(text)))
		require.NoError(t, err)
		require.Equal(t, blobOf(text).hash(), hash, name)
		require.Len(t, text, int(size))
		require.NoError(t, b.CheckBlob(t.Context(), hash), name)
	}
	require.NoError(t, b.Commit(t.Context()))
	requireSaved(t, s, save(t, s, "t", content).ID, content)
	require.Empty(t, verify(t, s))
}

func TestOnlyAVeryLargeFirstVersionHasChunks(t *testing.T) {
	t.Parallel()
	s, ctx := open(t, embedded(t)), t.Context()
	content, b := files{}, begin(t, s)
	for _, size := range []int{0, 100, pack.FrameSize - 1, pack.FrameSize, pack.FrameSize + 1, 3 * pack.FrameSize, chunkFirstFrom} {
		text := (noise(size, size/2) + strings.Repeat("text", size))[:size]
		content[strconv.Itoa(size)] = text
		for range 2 {
			hash, got, err := b.PutFirst(ctx, iotest.DataErrReader(strings.NewReader(text)), int64(size))
			require.NoError(t, err)
			require.Equal(t, blobOf(text).hash(), hash)
			require.EqualValues(t, size, got)
			require.NoError(t, b.CheckBlob(ctx, hash))
		}
	}
	broken := noise(1, 2<<20)
	_, _, err := b.PutFirst(ctx, io.MultiReader(strings.NewReader(broken), iotest.ErrReader(io.ErrUnexpectedEOF)), 3<<20)
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	require.NoError(t, errors.Join(b.Commit(ctx), b.Close()))
	require.ErrorIs(t, s.Checkpoints("").CheckBlob(ctx, blobOf(broken).hash()), errs.Corrupt)

	saved := save(t, s, "t", content)
	gc(t, s, GCOptions{})
	requireSaved(t, s, saved.ID, content)
	require.Empty(t, verify(t, s))
	for name, text := range content {
		require.Equal(t, len(text) >= chunkFirstFrom, chunksOf(t, s, text) != nil, name)
	}
}

func TestAStreamThatBreaksLeavesNoChunks(t *testing.T) {
	t.Parallel()
	s := open(t, embedded(t))
	b := begin(t, s)
	_, _, err := b.PutBlob(t.Context(), io.MultiReader(strings.NewReader(noise(1, 2<<20)), iotest.ErrReader(io.ErrUnexpectedEOF)))
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	require.NoError(t, b.Commit(t.Context()))
	report, err := s.Verify(t.Context())
	require.NoError(t, err)
	require.Zero(t, report.Objects)
}

func TestTenantsShareNoChunks(t *testing.T) {
	t.Parallel()
	s, content := open(t, embedded(t)), noise(1, 1<<20)
	save(t, s, "t", files{"file": content})
	other := s.Checkpoints("ann")
	require.ErrorIs(t, other.CheckBlob(t.Context(), chunksOf(t, s, content)[0]), errs.Corrupt)
	b, err := other.Begin(t.Context())
	require.NoError(t, err)
	root, err := put(t, b, tree.Empty, files{"file": content + "x"})
	require.NoError(t, errors.Join(err, other.Pin(t.Context(), "pin", []tree.Hash{root}, b), b.Close()))
	deleteHistory(t, s, "t")
	require.Greater(t, gc(t, s, GCOptions{}).FreedBytes, int64(len(content)))
	require.NoError(t, other.CheckBlob(t.Context(), blobOf(content+"x").hash()))
}

func TestADamagedChunkIsFoundAndHealed(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		options := fresh(t)
		s := open(t, options)
		spoilers := map[string]func(id objectID){
			"flipped":  func(id objectID) { rewrite(t, s, id, flip) },
			"no pack":  func(id objectID) { rewrite(t, s, id, func([]byte, int64) []byte { return nil }) },
			"no row":   func(id objectID) { tamper(t, s, `DELETE FROM objects WHERE id = ?`, id[:]) },
			"too long": func(id objectID) { tamper(t, s, `UPDATE objects SET length = length + 5 WHERE id = ?`, id[:]) },
		}
		for name, spoil := range spoilers {
			for _, finder := range []string{"verify", "a read"} {
				old := noise(len(name+finder), 1<<20)
				content := files{"file": old + "more"}
				save(t, s, "old", files{"file": old})
				c := save(t, s, "t", content)
				deleteHistory(t, s, "old")
				spoil(blobID(chunksOf(t, s, old)[3]))

				reader := open(t, options)
				if finder == "verify" {
					damage := verify(t, reader)
					require.Equal(t, []string{c.ID}, affected(damage), name)
					i := slices.IndexFunc(damage, func(d Damage) bool { return !d.Harmless })
					require.Equal(t, "file", damage[i].Path)
					require.Contains(t, damage[i].Problem, "its chunk")
				} else {
					_, err := tryLoad(t, reader, c.ID)
					require.ErrorIs(t, err, errs.Corrupt, name)
				}
				save(t, reader, "t", content)
				requireSaved(t, open(t, options), c.ID, content)
				deleteHistory(t, reader, "t")
				gc(t, reader, GCOptions{})
			}
		}
	})
}

func TestANewBlobThatSharesADamagedChunkIsHealedInItsBatch(t *testing.T) {
	t.Parallel()
	s, ctx, old := open(t, embedded(t)), t.Context(), noise(1, 1<<20)
	save(t, s, "t", files{"file": old})
	rewrite(t, s, blobID(chunksOf(t, s, old)[3]), flip)
	b := begin(t, s)
	hash, err := b.PutBytes(ctx, []byte(old+"more"))
	require.NoError(t, err)
	require.ErrorIs(t, b.CheckBlob(ctx, hash), errs.Corrupt)
	_, err = b.PutBytes(ctx, []byte(old+"more"))
	require.NoError(t, err)
	require.NoError(t, b.CheckBlob(ctx, hash))
	require.NoError(t, b.Commit(ctx))
	require.Empty(t, verify(t, s))
}

func TestAReaderFollowsChunksThatMove(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		s, old := open(t, fresh(t)), noise(1, 2<<20)
		content := old[:1<<20] + "x" + old[1<<20:]
		save(t, s, "old", files{"file": old})
		save(t, s, "t", files{"file": content})
		r, err := s.Checkpoints("").OpenBlob(t.Context(), blobOf(content).hash())
		require.NoError(t, err)
		defer r.Close()
		var got bytes.Buffer
		_, err = io.CopyN(&got, r, 1<<20)
		require.NoError(t, err)
		deleteHistory(t, s, "old")
		require.Positive(t, gc(t, s, GCOptions{}).Packs)
		_, err = got.ReadFrom(r)
		require.NoError(t, err)
		require.Equal(t, blobOf(content), blobOf(got.String()))
	})
}

func TestGCSaysWhatWaitsForTheGracePeriod(t *testing.T) {
	t.Parallel()
	now := time.Unix(1e9, 0).UTC()
	options := embedded(t)
	options.Now = func() time.Time { return now }
	s, grace := open(t, options), GCOptions{Grace: time.Hour}
	save(t, s, "kept", files{"file": large(1)})
	require.Zero(t, gc(t, s, grace))
	save(t, s, "t", files{"file": noise(2, 1<<20)})
	used := int64(historyUse(t, s, "t"))
	deleteHistory(t, s, "t")
	report := gc(t, s, grace)
	require.Equal(t, GCReport{WaitingBytes: used, WaitingUntil: now.Add(time.Hour)}, report)
	now = report.WaitingUntil
	report = gc(t, s, grace)
	require.Equal(t, used, report.FreedBytes)
	require.Zero(t, report.WaitingBytes)
}

func TestPruneCountsChunks(t *testing.T) {
	t.Parallel()
	s, v := open(t, embedded(t)), noise(1, 2<<20)
	alone := save(t, s, "t", files{"file": noise(2, 2<<20)})
	first := save(t, s, "t", files{"file": v})
	save(t, s, "t", files{"file": v + "more"})
	prune := func(maxBytes int64) []string {
		lease, err := s.Checkpoints("").AwaitWriter(t.Context(), "t")
		require.NoError(t, err)
		defer lease.Release()
		dropped, err := s.Checkpoints("").Prune(t.Context(), "t", lease, checkpoint.PruneRule{MaxBytes: maxBytes})
		require.NoError(t, err)
		return dropped
	}
	require.Equal(t, []string{alone.ID}, prune(1<<20))
	require.Equal(t, []string{first.ID}, prune(1))
	require.InEpsilon(t, len(v), historyUse(t, s, "t"), 0.01)
}
