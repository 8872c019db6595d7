package store

import (
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestBadOptions(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	for _, options := range []Options{
		{}, {Dir: dir, LeaseDuration: time.Second, RenewAfter: time.Second}, {Dir: dir, AuditEntries: -1},
		{Dir: dir, Database: "mysql://u:hunter2@127.0.0.1/db"}, {Dir: dir, Database: "postgres://u:hunter2@127.0.0.1:port/db"},
		{Dir: dir, Blobs: "/some/folder"}, {Dir: dir, Blobs: "s3://"}, {Dir: dir, Blobs: "s3://key:hunter2@bucket"},
		{Dir: dir, Blobs: "s3://bucket?endpont=http://127.0.0.1"}, {Dir: dir, Blobs: "s3://bucket?endpoint=127.0.0.1"},
		{Dir: dir, Blobs: "s3://bucket?endpoint=%zz"},
	} {
		_, err := Open(t.Context(), options)
		require.ErrorIs(t, err, errs.InvalidArgument, "%+v", options)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

func TestABucketNeedsKeys(t *testing.T) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	t.Setenv("HOME", t.TempDir())
	_, err := Open(t.Context(), Options{Dir: t.TempDir(), Blobs: "s3://bucket?endpoint=http://127.0.0.1:1"})
	require.ErrorContains(t, err, "AWS_ACCESS_KEY_ID")
}

func TestTheFolderIsPrivateAndLocksLeaveNothing(t *testing.T) {
	t.Parallel()
	options := embedded(t)
	s := open(t, options)
	for i := range 100 {
		unlock, err := s.Records().Lock(t.Context(), strconv.Itoa(i), record.Exclusive)
		require.NoError(t, err)
		defer unlock()
	}
	require.NoError(t, s.Close())
	unavailable(t, s.Ping(t.Context()))
	unavailable(t, s.Audit().Append(t.Context(), audit.Entry{}))
	_, err := s.Checkpoints("").Begin(t.Context())
	unavailable(t, err)
	info, err := os.Stat(options.Dir)
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o700), info.Mode().Perm())
	entries, err := os.ReadDir(filepath.Join(options.Dir, "store"))
	require.NoError(t, err)
	require.Len(t, entries, 2)
}

// It is not parallel, so that the allocations are its own.
func TestALargeBlobTakesLittleMemory(t *testing.T) {
	const size = packTarget + 1<<20
	s := open(t, embedded(t))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	b := begin(t, s)
	hash, _, err := b.PutBlob(t.Context(), io.LimitReader(rand.NewChaCha8([32]byte{}), size))
	require.NoError(t, err)
	_, err = b.PutBytes(t.Context(), []byte(large(1)))
	require.NoError(t, err)
	require.NoError(t, b.Commit(t.Context()))
	require.NoError(t, s.Checkpoints("").CheckBlob(t.Context(), hash))
	runtime.GC()
	runtime.ReadMemStats(&after)
	require.Less(t, int64(after.HeapSys)-int64(before.HeapSys), int64(size/2))
	require.Len(t, packs(t, s), 2, "a full pack is closed")
}

func TestABigBatchAsksFewQuestions(t *testing.T) {
	t.Parallel()
	s, content := open(t, embedded(t)), files{}
	for i := range 3000 {
		content[strconv.Itoa(i)] = strconv.Itoa(i)
	}
	for range 2 {
		require.Less(t, len(trace(s, func() { save(t, s, "t", content) }, "")), 200)
	}
}

func TestTheTreeCacheIsBounded(t *testing.T) {
	t.Parallel()
	c, wide := newTreeCache(), make(tree.Tree, maxCachedEntries/3)
	for i := range byte(10) {
		c.add("", tree.Hash{i}, wide)
		c.add("", tree.Hash{i}, wide)
	}
	require.Equal(t, 2*weight(wide), c.entries)
	_, ok := c.get("", tree.Hash{9})
	require.True(t, ok)
}

func TestTheAuditLogIsBoundedInBytes(t *testing.T) {
	t.Parallel()
	s := open(t, embedded(t))
	for i := range 3 {
		require.NoError(t, s.Audit().Append(t.Context(), audit.Entry{Subject: strconv.Itoa(i)}))
		if i == 1 {
			tamper(t, s, `UPDATE audit SET total = total + ? WHERE seq = 2`, maxAuditBytes)
		}
	}
	entries, err := s.Audit().List(t.Context(), audit.Filter{})
	require.NoError(t, err)
	require.Len(t, entries, 2)
}
