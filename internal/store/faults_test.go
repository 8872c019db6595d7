package store

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

// A hook runs before each storage step, and can fail it.
type hook func(step string) error

// intercept routes a store's steps through h until the function that it returns is called.
func intercept(s *Store, h hook) (restore func()) {
	var mu sync.Mutex
	serial := func(step string) error {
		mu.Lock()
		defer mu.Unlock()
		return h(step)
	}
	db, bucket, cached := s.db, s.bucket, s.cached
	s.db, s.bucket, s.cached = hookedDB{db, serial}, hookedBucket{bucket, serial}, hookedBucket{cached, serial}
	return func() { s.db, s.bucket, s.cached = db, bucket, cached }
}

func (h hook) query(ctx context.Context, q sqldb.Querier, query string, args []any) sqldb.Result {
	if err := h(query); err != nil {
		return sqldb.Failed(err)
	}
	return q.Query(ctx, query, args...)
}

func (h hook) do(step string, do func() error) error {
	if err := h(step); err != nil {
		return err
	}
	return do()
}

type hookedDB struct {
	sqldb.DB
	hook hook
}

func (d hookedDB) Query(ctx context.Context, query string, args ...any) sqldb.Result {
	return d.hook.query(ctx, d.DB, query, args)
}

func (d hookedDB) Write(ctx context.Context, durability sqldb.Durability, do func(sqldb.Tx) error) error {
	commit := map[sqldb.Durability]string{sqldb.Synced: "synced commit", sqldb.Relaxed: "relaxed commit"}[durability]
	err := d.DB.Write(ctx, durability, func(tx sqldb.Tx) error {
		if err := do(hookedTx{tx, d.hook}); err != nil {
			return err
		}
		return d.hook(commit)
	})
	if err != nil {
		return err
	}
	if err := d.hook("confirm"); err != nil {
		return fmt.Errorf("%w: %w", sqldb.ErrInDoubt, err)
	}
	return nil
}

type hookedTx struct {
	sqldb.Tx
	hook hook
}

func (t hookedTx) Query(ctx context.Context, query string, args ...any) sqldb.Result {
	return t.hook.query(ctx, t.Tx, query, args)
}

func (t hookedTx) Exec(ctx context.Context, query string, args ...any) error {
	return t.hook.do(query, func() error { return t.Tx.Exec(ctx, query, args...) })
}

type hookedBucket struct {
	pack.Bucket
	hook hook
}

func (b hookedBucket) Create(name string) (pack.Draft, error) {
	if err := b.hook("create pack"); err != nil {
		return nil, err
	}
	draft, err := b.Bucket.Create(name)
	return hookedDraft{draft, b.hook}, err
}

func (b hookedBucket) Open(ctx context.Context, name string, start, length int64) (io.ReadCloser, error) {
	if err := b.hook("read pack"); err != nil {
		return nil, err
	}
	return b.Bucket.Open(ctx, name, start, length)
}

func (b hookedBucket) Remove(ctx context.Context, name string) error {
	return b.hook.do("remove pack", func() error { return b.Bucket.Remove(ctx, name) })
}

type hookedDraft struct {
	pack.Draft
	hook hook
}

func (d hookedDraft) WriteAt(p []byte, offset int64) (int, error) {
	if err := d.hook("write pack"); err != nil {
		n, _ := d.Draft.WriteAt(p[:len(p)/2], offset)
		return n, err
	}
	return d.Draft.WriteAt(p, offset)
}

func (d hookedDraft) Seal(ctx context.Context, size int64) error {
	return d.hook.do("sync pack", func() error { return d.Draft.Seal(ctx, size) })
}

var errInjected = errs.Unavailable.Errorf("injected")

// failStep runs do with its step n failing, and reports whether it had that many steps.
func failStep(s *Store, n int, do func()) (reached bool) {
	defer intercept(s, func(string) error {
		if n--; n == -1 {
			return errInjected
		}
		return nil
	})()
	do()
	return n < 0
}

// trace returns those steps of do that start with one of some prefixes.
func trace(s *Store, do func(), prefixes ...string) (steps []string) {
	defer intercept(s, func(step string) error {
		if i := slices.IndexFunc(prefixes, func(p string) bool { return strings.HasPrefix(step, p) }); i >= 0 {
			steps = append(steps, prefixes[i])
		}
		return nil
	})()
	do()
	return steps
}

func TestOrderOfSyncs(t *testing.T) {
	t.Parallel()
	s := open(t, embedded(t))
	watched := []string{"sync pack", "INSERT INTO objects", "INSERT INTO checkpoints", "DELETE FROM objects", "DELETE FROM packs", "synced commit", "remove pack"}
	steps := func(do func()) []string { return trace(s, do, watched...) }

	require.Equal(t, []string{"sync pack", "INSERT INTO objects", "INSERT INTO checkpoints", "synced commit"},
		steps(func() { save(t, s, "old", files{"kept": large(1), "dropped": large(2)}) }))
	require.Equal(t, []string{"INSERT INTO objects", "INSERT INTO checkpoints", "synced commit"},
		steps(func() { save(t, s, "t", files{"kept": large(1), "edit": "small"}) }), "an edit costs one sync")
	require.Empty(t, steps(func() {
		l, err := s.Checkpoints("").AcquireWriter(t.Context(), "t")
		require.NoError(t, err)
		require.NoError(t, l.Renew(t.Context()))
		l.Release()
		begin(t, s).Close()
		require.NoError(t, s.Audit().Append(t.Context(), audit.Entry{}))
	}))
	deleteHistory(t, s, "old")
	require.Equal(t, []string{
		"DELETE FROM objects", "synced commit", "sync pack", "INSERT INTO objects", "DELETE FROM packs", "synced commit", "remove pack",
	}, steps(func() { gc(t, s, GCOptions{}) }))
}

func TestEachStepOfASaveFails(t *testing.T) {
	onEachBackend(t, func(t *testing.T, fresh backend) {
		s := open(t, fresh(t))
		for n, reached := 0, true; reached; n++ {
			content := files{"a/large": large(n), "small": fmt.Sprint(n)}
			var id string
			reached = failStep(s, n, func() {
				c, err := trySave(t, s, "t", tree.Empty, content)
				if id = c.ID; err != nil {
					require.ErrorIs(t, err, errInjected)
				}
			})
			if c, err := s.Checkpoints("").Get(t.Context(), id); c != nil || err != nil || !reached {
				requireSaved(t, s, id, content)
			}
		}
		require.Empty(t, verify(t, s))
		require.Zero(t, gc(t, s, GCOptions{}).Leftovers)
	})
}

func TestACommitCanBeRepeatedAfterAnyFailure(t *testing.T) {
	t.Parallel()
	s := open(t, embedded(t))
	want := files{}
	for n, reached := 0, true; reached; n++ {
		b := begin(t, s)
		want[fmt.Sprint(n)] = large(n)
		_, err := b.PutBytes(t.Context(), []byte(large(n)))
		require.NoError(t, err)
		reached = failStep(s, n, func() { err = b.Commit(t.Context()) })
		require.Equal(t, reached, err != nil)
		require.NoError(t, b.Commit(t.Context()))
		b.Close()
	}
	c := save(t, s, "t", want)
	require.Len(t, packs(t, s), len(want))
	gc(t, s, GCOptions{})
	requireSaved(t, s, c.ID, want)
}

func TestEachStepOfGCFails(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s := open(t, embedded(t))
	for n, reached := 0, true; reached; n++ {
		kept := files{"kept": large(n)}
		deleteHistory(t, s, "t")
		save(t, s, "old", files{"kept": kept["kept"], "dropped": "text"})
		c := save(t, s, "t", kept)
		deleteHistory(t, s, "old")
		reached = failStep(s, n, func() {
			if _, err := s.GC(t.Context(), GCOptions{}); err != nil {
				require.ErrorIs(t, err, errInjected)
			}
		})
		gc(t, s, GCOptions{})
		requireSaved(t, s, c.ID, kept)
		require.Len(t, packs(t, s), 1)
	}
}
