package store

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/poll"
)

// A lease is valid while three things hold: its token is in the history's row, that row has not expired, and a process
// holds the lock that is named after the token. So a lease ends without any write when it is released, or when its
// process dies.
type lease struct {
	store  tenantStore
	token  string
	unlock func()
	ended  context.Context
	end    func()

	renewer sync.WaitGroup
	mu      sync.Mutex
	terms   checkpoint.Terms
}

type historyRow struct {
	head, token    string
	fence, expires int64
}

func (v tenantStore) readHistory(ctx context.Context, q sqldb.Querier, history string) (row historyRow, now time.Time, err error) {
	_, err = q.Query(ctx, `SELECT head, token, fence, expires FROM threads WHERE tenant = ? AND thread = ?`, v.tenant, history).
		One(&row.head, &row.token, &row.fence, &row.expires)
	if err == nil {
		now, err = v.now(ctx, q)
	}
	return row, now, err
}

func (v tenantStore) lockHistory(ctx context.Context, tx sqldb.Tx, history string) (historyRow, time.Time, error) {
	if err := v.lockInTx(ctx, tx, "thread", v.tenant, history); err != nil {
		return historyRow{}, time.Time{}, err
	}
	return v.readHistory(ctx, tx, history)
}

func tokenLock(token string) string { return "lease/" + token }

func (v tenantStore) writerQueue(history string) string { return "writers/" + v.tag() + "/" + history }

// checkLeaseFree fails unless the lease in a history's row has ended.
func (v tenantStore) checkLeaseFree(history string, row historyRow, now time.Time) error {
	if row.expires <= now.UnixNano() {
		return nil
	}
	held, err := v.locks.Held(tokenLock(row.token))
	if err == nil && held {
		return checkpoint.ErrWriterConflict.Errorf("another operation is writing to %q; try again when it has ended", history)
	}
	return err
}

func (v tenantStore) AcquireWriter(ctx context.Context, history string) (checkpoint.Lease, error) {
	l, err := v.acquire(ctx, history)
	if err != nil {
		return nil, err
	}
	return l, nil
}

func (v tenantStore) acquire(ctx context.Context, history string) (*lease, error) {
	l := &lease{store: v, token: randomHex(12)}
	var err error
	// Nobody else knows the token yet, so its lock is free.
	if l.unlock, err = v.locks.Try(tokenLock(l.token), record.Exclusive); err != nil {
		return nil, err
	}
	err = v.db.Write(ctx, sqldb.Relaxed, func(tx sqldb.Tx) error {
		row, now, err := v.lockHistory(ctx, tx, history)
		if err != nil {
			return err
		}
		if err := v.checkLeaseFree(history, row, now); err != nil {
			return err
		}
		l.terms = v.termsFrom(now, history, row.fence+1)
		return tx.Exec(ctx, `INSERT INTO threads VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (tenant, thread)
			DO UPDATE SET fence = excluded.fence, token = excluded.token, expires = excluded.expires`,
			v.tenant, history, "", l.terms.Fence, l.token, l.terms.Expires.UnixNano())
	})
	if err != nil {
		l.unlock()
		return nil, err
	}
	l.ended, l.end = context.WithCancel(v.closing)
	return l, nil
}

func (v tenantStore) termsFrom(now time.Time, history string, fence int64) checkpoint.Terms {
	return checkpoint.Terms{History: history, Fence: fence, Expires: now.Add(v.options.LeaseDuration), RenewAfter: now.Add(v.options.RenewAfter)}
}

func (v tenantStore) AwaitWriter(ctx context.Context, history string) (checkpoint.Lease, error) {
	var (
		l       *lease
		refused bool
	)
	err := v.locks.Await(ctx, v.writerQueue(history), func() (ok bool, err error) {
		if refused {
			// After a refusal, poll with a read. That is cheaper than a write, and does not slow the lease's holder.
			row, now, errRead := v.readHistory(ctx, v.db, history)
			if errRead != nil {
				return false, errRead
			}
			err = v.checkLeaseFree(history, row, now)
		}
		if err == nil {
			l, err = v.acquire(ctx, history)
		}
		if refused = errors.Is(err, checkpoint.ErrWriterConflict); refused {
			return false, nil
		}
		return err == nil, err
	})
	if err != nil && ctx.Err() != nil {
		return nil, fmt.Errorf("%w: %w", checkpoint.ErrWriterConflict.Errorf("gave up waiting for another operation on %q", history), ctx.Err())
	} else if err != nil {
		return nil, err
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.closing.Err() == nil {
		l.renewer.Add(1)
		v.renewers.Go(l.keepAlive)
	}
	return l, nil
}

func (l *lease) keepAlive() {
	defer l.renewer.Done()
	options := l.store.options
	for pause := options.RenewAfter; poll.Sleep(l.ended, pause) == nil; {
		switch err := l.Renew(l.ended); {
		case err == nil:
			pause = options.RenewAfter
		case errors.Is(err, checkpoint.ErrWriterLost):
			return
		default:
			pause = (options.LeaseDuration - options.RenewAfter) / 10
		}
	}
}

func (l *lease) Terms() checkpoint.Terms {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.terms
}

func (l *lease) Renew(ctx context.Context) error {
	v, terms := l.store, l.Terms()
	err := v.db.Write(ctx, sqldb.Relaxed, func(tx sqldb.Tx) error {
		_, now, err := v.checkWriter(ctx, tx, terms.History, l)
		if err != nil {
			return err
		}
		terms = v.termsFrom(now, terms.History, terms.Fence)
		return tx.Exec(ctx, `UPDATE threads SET expires = ? WHERE tenant = ? AND thread = ?`, terms.Expires.UnixNano(), v.tenant, terms.History)
	})
	if err == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.terms = terms
	}
	return err
}

func (l *lease) Release() {
	l.end()
	l.renewer.Wait()
	l.unlock()
	l.store.locks.Wake(l.store.writerQueue(l.Terms().History))
}

// checkWriter locks a history's row and returns its head, if the lease is valid and belongs to that history.
func (v tenantStore) checkWriter(ctx context.Context, tx sqldb.Tx, history string, given checkpoint.Lease) (head string, now time.Time, err error) {
	row, now, err := v.lockHistory(ctx, tx, history)
	if err != nil {
		return "", now, err
	}
	if l, ok := given.(*lease); !ok || l.ended.Err() != nil || l.token != row.token || row.expires <= now.UnixNano() {
		return "", now, checkpoint.ErrWriterLost.Errorf("the right to write to %q has ended; try again", history)
	}
	return row.head, now, nil
}
