package store

import (
	"context"
	"time"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
)

// A sweep is the step of garbage collection that deletes objects. It must not delete one that an open batch has been
// told exists, and two things see to that. First, each batch holds a shared lock, for which a sweep waits. Second,
// because a lock in PostgreSQL is lost with its connection, sweeps are counted, and a batch commits only if the count
// is still the one that it began with.

// drainTimeout is how long a sweep keeps new batches out while it waits for the open ones to end. It is short because
// the owner of an open batch may be waiting to begin another.
const drainTimeout = 200 * time.Millisecond

// holdOffSweeps takes the shared lock of a batch. It first passes the lock by which a waiting sweep keeps new batches
// out.
func (v tenantStore) holdOffSweeps(ctx context.Context) (unlock func(), err error) {
	tag := v.tag()
	leave, err := v.locks.Lock(ctx, "gate/"+tag, record.Shared)
	if err != nil {
		return nil, err
	}
	defer leave()
	return v.locks.Lock(ctx, "batches/"+tag, record.Shared)
}

// holdOffBatches returns once a tenant has no open batch, and keeps new ones out until unlock is called. Without wait,
// it gives up after one short attempt and returns a nil unlock.
func (s *Store) holdOffBatches(ctx context.Context, tag string, wait bool) (unlock func(), err error) {
	for {
		if unlock, err = s.drainBatches(ctx, tag); unlock != nil || err != nil || !wait {
			return unlock, err
		}
		select {
		case <-time.After(drainTimeout):
		case <-ctx.Done():
		}
	}
}

func (s *Store) drainBatches(ctx context.Context, tag string) (unlock func(), err error) {
	brief, cancel := context.WithTimeout(ctx, drainTimeout)
	defer cancel()
	open, err := s.locks.Lock(brief, "gate/"+tag, record.Exclusive)
	if err == nil {
		defer open()
		unlock, err = s.locks.Lock(brief, "batches/"+tag, record.Exclusive)
	}
	if errs.ClassOf(err) == errs.Conflict {
		return nil, ctx.Err()
	}
	return unlock, err
}

// lockObjects locks a tenant's objects until tx ends. A transaction that adds or refers to objects takes the lock
// shared, and one that removes or moves them takes it exclusively.
func (s *Store) lockObjects(ctx context.Context, tx sqldb.Tx, tag string, shared bool) error {
	return tx.Lock(ctx, s.locks.Key("tx/objects/"+tag), shared)
}

// lockObjectsUnlessSwept is lockObjects, but fails if there has been a sweep since the count sweeps was read.
func (v tenantStore) lockObjectsUnlessSwept(ctx context.Context, tx sqldb.Tx, sweeps int64, shared bool) error {
	tag := v.tag()
	if err := v.lockObjects(ctx, tx, tag, shared); err != nil {
		return err
	}
	current, err := countSweeps(ctx, tx, tag)
	if err == nil && current != sweeps {
		return errs.Unavailable.Errorf("the database was away, and garbage was collected meanwhile; nothing was stored, so try again")
	}
	return err
}

func countSweeps(ctx context.Context, q sqldb.Querier, tag string) (total int64, err error) {
	_, err = q.Query(ctx, `SELECT total FROM sweeps WHERE tag = ?`, tag).One(&total)
	return total, err
}

// beginSweep locks a tenant's objects for a transaction that removes some, and counts the sweep.
func (s *Store) beginSweep(ctx context.Context, tx sqldb.Tx, tag string) error {
	if err := s.lockObjects(ctx, tx, tag, false); err != nil {
		return err
	}
	return tx.Exec(ctx, `INSERT INTO sweeps VALUES (?, 1) ON CONFLICT (tag) DO UPDATE SET total = sweeps.total + 1`, tag)
}
