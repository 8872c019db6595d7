package store

import (
	"context"
	"time"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
)

// Two things keep a sweep from removing what a batch relies on. A lock makes the sweep wait for open
// batches. Since a lock in PostgreSQL is lost with its connection, each sweep is also counted, and a
// batch commits only if the count is still the one that it began with.

// drainTimeout is how long a sweep keeps new batches out while the open ones end. It is bounded because
// the owner of an open batch may be waiting to begin another.
const drainTimeout = 200 * time.Millisecond

func (v tenantStore) holdOffSweeps(ctx context.Context) (unlock func(), err error) {
	tag := v.tag()
	leave, err := v.locks.Lock(ctx, "gate/"+tag, record.Shared)
	if err != nil {
		return nil, err
	}
	defer leave()
	return v.locks.Lock(ctx, "batches/"+tag, record.Shared)
}

// holdOffBatches returns once a tenant has no open batch. Unless it is to wait, it gives up after one
// short attempt and returns a nil unlock.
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

// lockObjects orders a transaction against those that remove or move the tenant's objects, which are the
// ones that do not share.
func (s *Store) lockObjects(ctx context.Context, tx sqldb.Tx, tag string, shared bool) error {
	return tx.Lock(ctx, s.locks.Key("tx/objects/"+tag), shared)
}

// lockObjectsUnlessSwept is enter for a transaction that relies on there having been no sweep since a count.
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

// beginSweep starts a transaction that removes objects or packs.
func (s *Store) beginSweep(ctx context.Context, tx sqldb.Tx, tag string) error {
	if err := s.lockObjects(ctx, tx, tag, false); err != nil {
		return err
	}
	return tx.Exec(ctx, `INSERT INTO sweeps VALUES (?, 1) ON CONFLICT (tag) DO UPDATE SET total = sweeps.total + 1`, tag)
}
