// Package recordtest holds a [record.Store] to its contract.
package recordtest

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

// Open opens the same storage at each call, as one more process would. Exit ends that process.
type Open func() (store record.Store, exit func())

// Run runs the suite on storage that starts empty.
func Run(t *testing.T, open Open) {
	a, _ := open()
	b, _ := open()
	t.Run("values", func(t *testing.T) { values(t, a, b) })
	t.Run("lists", func(t *testing.T) { lists(t, a) })
	t.Run("tables", func(t *testing.T) { tables(t, a) })
	t.Run("updates are atomic", func(t *testing.T) { atomicUpdates(t, a, b) })
	t.Run("lock modes in one process", func(t *testing.T) { lockModes(t, a, a) })
	t.Run("lock modes across processes", func(t *testing.T) { lockModes(t, a, b) })
	t.Run("locks exclude", func(t *testing.T) { locksExclude(t, a, b) })
	t.Run("a lock ends with its process", func(t *testing.T) {
		doomed, exit := open()
		unlock := tryLock(t, doomed, "held", record.Exclusive)
		exit()
		require.NotNil(t, tryLock(t, a, "held", record.Exclusive))
		unlock()
		require.Nil(t, tryLock(t, b, "held", record.Shared))
	})
	t.Run("clock", func(t *testing.T) {
		now, err := a.Now(t.Context())
		require.NoError(t, err)
		require.WithinDuration(t, time.Now(), now, time.Hour)
	})
}

func put(t *testing.T, s record.Store, key record.Key, value []byte) {
	require.NoError(t, s.Update(t.Context(), key, func([]byte) ([]byte, error) { return value, nil }))
}

func values(t *testing.T, a, b record.Store) {
	key := record.Key{Kind: "value", ID: "\x00\xff'?"}
	is := func(key record.Key, want []byte) {
		got, err := b.Get(t.Context(), key)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	is(key, nil)
	for _, value := range [][]byte{{0, 255}, {0, 255}, {}, nil, nil, {1}} {
		put(t, a, key, value)
		is(key, value)
	}
	is(record.Key{Kind: key.Kind, Tenant: "bob", ID: key.ID}, nil)
	is(record.Key{Kind: "other", ID: key.ID}, nil)

	refusal := errors.New("refused")
	require.Same(t, refusal, a.Update(t.Context(), key, func([]byte) ([]byte, error) { return []byte{2}, refusal }))
	is(key, []byte{1})
	require.NoError(t, a.Update(t.Context(), key, func(old []byte) ([]byte, error) { old[0]++; return old, nil }))
	is(key, []byte{2})
}

func lists(t *testing.T, s record.Store) {
	all := []string{"", "B", "a", "a%", "a/1", "a\xff", "a\xff\xff", "b", "é", "\xff"}
	for _, id := range all {
		put(t, s, record.Key{Kind: "list", Tenant: "ann", ID: id}, []byte(id))
	}
	put(t, s, record.Key{Kind: "list", Tenant: "bob", ID: "a"}, []byte("bob's"))
	for prefix, want := range map[string][]string{"": all, "a": all[2:7], "a%": {"a%"}, "a\xff": all[5:7], "\xff": {"\xff"}, "c": nil} {
		rows, err := s.List(t.Context(), record.Key{Kind: "list", Tenant: "ann", ID: prefix})
		require.NoError(t, err)
		var got []string
		for _, row := range rows {
			require.Equal(t, record.Key{Kind: "list", Tenant: "ann", ID: string(row.Value)}, row.Key)
			got = append(got, row.ID)
		}
		require.Equal(t, want, got, "prefix %q", prefix)
	}
	rows, err := s.ListAll(t.Context(), "list")
	require.NoError(t, err)
	require.Len(t, rows, len(all)+1)
}

func tables(t *testing.T, s record.Store) {
	ctx, table := t.Context(), record.NewTable[int](s, "table")
	require.NoError(t, table.Put(ctx, "ann", "a", 1))
	require.NoError(t, table.Put(ctx, "bob", "b", 2))
	put(t, s, record.Key{Kind: "table", Tenant: "ann", ID: "bad"}, []byte("{"))
	list, err := table.List(ctx, "ann", "")
	require.ErrorIs(t, err, errs.Corrupt)
	require.Equal(t, []int{1}, list)
	require.ErrorIs(t, table.Update(ctx, "ann", "bad", func(old *int) (*int, error) { return old, nil }), errs.Corrupt)
	require.NoError(t, table.Delete(ctx, "ann", "bad"))
	list, err = table.ListAll(ctx)
	require.NoError(t, err)
	require.Equal(t, []int{1, 2}, list)
}

const workers, rounds = 4, 10

func race(t *testing.T, a, b record.Store, step func(record.Store) error) {
	var group errgroup.Group
	for w := range workers {
		group.Go(func() (err error) {
			for round := 0; round < rounds && err == nil; round++ {
				err = step([]record.Store{a, b}[w%2])
			}
			return err
		})
	}
	require.NoError(t, group.Wait())
}

func requireCount(t *testing.T, s record.Store, id string) {
	count, err := record.NewTable[int](s, "count").Get(t.Context(), "", id)
	require.NoError(t, err)
	require.Equal(t, workers*rounds, *count)
}

func plusOne(old *int) *int {
	if old == nil {
		return new(1)
	}
	return new(*old + 1)
}

func atomicUpdates(t *testing.T, a, b record.Store) {
	race(t, a, b, func(s record.Store) error {
		return record.NewTable[int](s, "count").Update(t.Context(), "", "updated", func(old *int) (*int, error) { return plusOne(old), nil })
	})
	requireCount(t, a, "updated")
}

func locksExclude(t *testing.T, a, b record.Store) {
	race(t, a, b, func(s record.Store) error {
		unlock, err := s.Lock(t.Context(), "count", record.Exclusive)
		if err != nil {
			return err
		}
		defer unlock()
		table := record.NewTable[int](s, "count")
		old, err := table.Get(t.Context(), "", "locked")
		return errors.Join(err, table.Put(t.Context(), "", "locked", *plusOne(old)))
	})
	requireCount(t, a, "locked")
}

func tryLock(t *testing.T, s record.Store, name string, mode record.LockMode) func() {
	unlock, err := s.TryLock(t.Context(), name, mode)
	require.NoError(t, err)
	return unlock
}

func lockModes(t *testing.T, a, b record.Store) {
	const name = "any/../name\x00"
	first, second := tryLock(t, a, name, record.Shared), tryLock(t, b, name, record.Shared)
	require.NotNil(t, second)
	first()
	first()
	require.Nil(t, tryLock(t, a, name, record.Exclusive))
	second()

	unlock := tryLock(t, a, name, record.Exclusive)
	require.NotNil(t, unlock)
	defer unlock()
	for _, mode := range []record.LockMode{record.Shared, record.Exclusive} {
		require.Nil(t, tryLock(t, b, name, mode))
		brief, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		_, err := b.Lock(brief, name, mode)
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded)
		tryLock(t, b, "another", mode)()
	}
}
