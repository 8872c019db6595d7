package checkpointtest

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
)

func leaseCases() map[string]func(*fixture) {
	return map[string]func(*fixture){
		"lease terms":                    leaseTerms,
		"one writer for each history":    oneWriter,
		"an expired lease is lost":       expiredLease,
		"a dead process's lease is free": deadProcess,
		"an awaited lease renews itself": awaitedLease,
		"one of many takers wins":        racingTakers,
		"writers race on one history":    racingWriters,
	}
}

func leaseTerms(f *fixture) {
	check := func(l checkpoint.Lease, duration, renewAfter time.Duration) {
		fence := l.Terms().Fence
		for range 3 {
			f.Equal(checkpoint.Terms{History: l.Terms().History, Fence: fence, Expires: f.now().Add(duration), RenewAfter: f.now().Add(renewAfter)}, l.Terms())
			f.advance(duration - 1)
			f.NoError(l.Renew(f.ctx))
		}
	}
	f.Equal("t", f.lease("t").Terms().History)
	check(f.lease("t"), 120*time.Second, 45*time.Second)
	brisk := f.open(Settings{Now: f.now, LeaseDuration: 10 * time.Second, RenewAfter: time.Second}).Tenant("ann")
	check(must(brisk.AcquireWriter(f.ctx, "u"))(f), 10*time.Second, time.Second)
}

// lost asserts that a lease of the history t, whose head is a, is good for nothing.
func (f *fixture) lost(l checkpoint.Lease) {
	for _, call := range []func() error{
		func() error { return l.Renew(f.ctx) },
		func() error { return f.store.Append(f.ctx, f.next("t", "b"), "a", l, nil) },
		func() error { return f.store.DeleteHead(f.ctx, "t", "a", l) },
		func() error { return f.store.DeleteHistory(f.ctx, "t", l) },
		func() error { return second(f.store.Prune(f.ctx, "t", l, checkpoint.PruneRule{})) },
	} {
		f.refused(checkpoint.ErrWriterLost, call)
	}
}

func oneWriter(f *fixture) {
	f.add("t", "a", nil)
	first, other := f.lease("t"), f.other()
	for _, s := range []checkpoint.Store{f.store, other} {
		f.ErrorIs(second(s.AcquireWriter(f.ctx, "t")), checkpoint.ErrWriterConflict)
		must(s.AcquireWriter(f.ctx, "u"))(f).Release()
	}
	first.Release()
	f.lost(first)
	next := must(other.AcquireWriter(f.ctx, "t"))(f)
	f.Greater(next.Terms().Fence, first.Terms().Fence)
	first.Release()
	f.NoError(next.Renew(f.ctx))
}

func expiredLease(f *fixture) {
	f.add("t", "a", nil)
	stale := f.lease("t")
	f.advance(120 * time.Second)
	f.lost(stale)
	next := must(f.other().AcquireWriter(f.ctx, "t"))(f)
	f.Greater(next.Terms().Fence, stale.Terms().Fence)
	f.lost(stale)
	stale.Release()
	f.ErrorIs(second(f.store.AcquireWriter(f.ctx, "t")), checkpoint.ErrWriterConflict)
	f.NoError(next.Renew(f.ctx))
}

func deadProcess(f *fixture) {
	f.add("t", "a", files{"a": "1"})
	fence := f.lease("t").Terms().Fence
	f.process.Exit()
	f.store = f.other()
	f.Greater(must(f.store.AcquireWriter(f.ctx, "t"))(f).Terms().Fence, fence)
	f.Equal("a", f.head("t"))
}

func awaitedLease(f *fixture) {
	s := f.open(Settings{LeaseDuration: time.Hour, RenewAfter: 5 * time.Millisecond}).Tenant("ann")
	l := must(s.AwaitWriter(f.ctx, "t"))(f)
	defer l.Release()
	first := l.Terms()
	f.Eventually(func() bool { return l.Terms().Expires.After(first.Expires) }, time.Minute, time.Millisecond)

	brief, cancel := context.WithTimeout(f.ctx, 20*time.Millisecond)
	defer cancel()
	err := second(s.AwaitWriter(brief, "t"))
	f.ErrorIs(err, context.DeadlineExceeded)
	f.ErrorIs(err, checkpoint.ErrWriterConflict)
}

func racingTakers(f *fixture) {
	var (
		group errgroup.Group
		won   atomic.Int32
	)
	stores := []checkpoint.Store{f.store, f.other()}
	for i := range 8 {
		group.Go(func() error {
			_, err := stores[i%2].AcquireWriter(f.ctx, "t")
			if err == nil {
				won.Add(1)
			} else if errors.Is(err, checkpoint.ErrWriterConflict) {
				return nil
			}
			return err
		})
	}
	f.NoError(group.Wait())
	f.EqualValues(1, won.Load())
}

func racingWriters(f *fixture) {
	const writers, rounds = 4, 5
	f.add("t", "a", nil)
	f.lease("t").Release()
	write := func(s checkpoint.Store, id string) error {
		l, err := s.AwaitWriter(f.ctx, "t")
		if err != nil {
			return err
		}
		defer l.Release()
		head, err := s.Head(f.ctx, "t")
		if err != nil {
			return err
		}
		c := checkpoint.Checkpoint{ID: id, History: "t", Parent: head.ID, CreatedAt: f.now(), Reason: checkpoint.Automatic, Root: tree.Empty}
		return s.Append(f.ctx, c, head.ID, l, nil)
	}
	var group errgroup.Group
	stores := []checkpoint.Store{f.store, f.other()}
	for w := range writers {
		group.Go(func() (err error) {
			for round := 0; round < rounds && err == nil; round++ {
				err = write(stores[w%2], fmt.Sprint(w, "-", round))
			}
			return err
		})
	}
	f.NoError(group.Wait())
	f.Len(f.chain("t"), writers*rounds+1)
}

// chain returns a history's ids, newest first, after checking that each is the parent of the one before.
func (f *fixture) chain(history string) []string {
	list := must(f.store.Recent(f.ctx, history, 1000))(f)
	want := f.head(history)
	for _, c := range list {
		f.Equal(want, c.ID)
		want = c.Parent
	}
	f.Empty(want)
	return ids(list)
}
