package store

import (
	"context"
	"io"
	"slices"
	"time"

	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
)

// A packUse is a pack and how much of it is still needed.
type packUse struct {
	id, size, created int64
	name              string // "" for one that is inline
	live              int64
	young             int64 // the part of live that only the grace period keeps
	objects           int
}

// A sweepPlan lists a tenant's unreachable objects, and how much of each pack is still in use.
type sweepPlan struct {
	dead  []objectID
	packs []*packUse
}

// marks are the objects that a collection keeps.
type marks struct {
	*walker
	young map[objectID]bool // those that only the grace period keeps
}

// collectTenant collects one tenant's garbage. The long parts, marking and compacting, run while writers go on. Writers
// wait only while it marks what they added meanwhile, and deletes the rows.
func (c *collection) collectTenant(ctx context.Context, v tenantStore) error {
	marks := &marks{walker: v.newChunkWalker(v.freshBucket(), refuseDamaged), young: map[objectID]bool{}}
	plan, err := c.plan(ctx, v, marks)
	if err != nil {
		return err
	}
	if len(plan.dead) > 0 && !c.dryRun {
		if plan, err = c.sweep(ctx, v, marks); err != nil {
			return err
		}
	}
	c.report.Objects += len(plan.dead)
	c.reportWaiting(plan.packs)
	return c.compact(ctx, v, plan.packs)
}

// reportWaiting counts the garbage that the grace period keeps.
func (c *collection) reportWaiting(packs []*packUse) {
	for _, p := range packs {
		waiting := p.young
		if p.created > c.cutoff {
			waiting += p.size - p.live
		}
		c.report.WaitingBytes += waiting
		if until := time.Unix(0, p.created).Add(c.grace).UTC(); waiting > 0 && until.After(c.report.WaitingUntil) {
			c.report.WaitingUntil = until
		}
	}
}

func (c *collection) sweep(ctx context.Context, v tenantStore, marks *marks) (plan sweepPlan, err error) {
	unlock, err := v.holdOffBatches(ctx, v.tag(), c.thorough)
	if unlock == nil {
		return plan, err
	}
	defer unlock()
	err = v.db.Write(ctx, sqldb.Synced, func(tx sqldb.Tx) error {
		// From here no commit of the tenant's can finish, so what the plan reads stays true.
		if err := v.beginSweep(ctx, tx, v.tag()); err != nil {
			return err
		}
		if plan, err = c.plan(ctx, v, marks); err != nil {
			return err
		}
		if err := deleteRows(ctx, tx, "objects", v.tenant, plan.dead, objectKey); err != nil {
			return err
		}
		return tx.Exec(ctx, `DELETE FROM damaged WHERE tenant = ?`, v.tenant)
	})
	return plan, err
}

// plan marks all that is needed now, and returns the rest. The result is exact only while no commit can finish.
// Otherwise it may list new objects as dead.
func (c *collection) plan(ctx context.Context, v tenantStore, marks *marks) (plan sweepPlan, err error) {
	if err := c.mark(ctx, v, marks); err != nil {
		return plan, err
	}
	damaged, err := v.knownDamage(ctx, v.db)
	if err != nil {
		return plan, err
	}
	for id := range damaged {
		if marks.reached(id) {
			return plan, refuseDamaged(explainDamage(id, errs.Corrupt.Errorf("it could not be read")))
		}
	}
	err = v.db.Snapshot(ctx, func(q sqldb.Querier) error {
		if plan.packs, err = v.listPacks(ctx, q); err == nil {
			plan.dead, err = v.countLive(ctx, q, marks, plan.packs)
		}
		return err
	})
	return plan, err
}

func (v tenantStore) listPacks(ctx context.Context, q sqldb.Querier) (packs []*packUse, err error) {
	var (
		row  packUse
		name []byte
	)
	err = q.Query(ctx, `SELECT id, name, size, created FROM packs WHERE tenant = ? ORDER BY id`, v.tenant).Each(func() error {
		row.name = string(name)
		packs = append(packs, new(row))
		return nil
	}, &row.id, &name, &row.size, &row.created)
	return packs, err
}

// countLive counts each marked object towards its pack, and returns the unmarked ones.
func (v tenantStore) countLive(ctx context.Context, q sqldb.Querier, marks *marks, packs []*packUse) (dead []objectID, err error) {
	byID := make(map[int64]*packUse, len(packs))
	for _, p := range packs {
		byID[p.id] = p
	}
	var (
		id             objectID
		packID, length int64
	)
	missing := len(marks.seen)
	err = q.Query(ctx, `SELECT id, pack, length FROM objects WHERE tenant = ?`, v.tenant).Each(func() error {
		if !marks.reached(id) {
			dead = append(dead, id)
		} else if p := byID[packID]; p != nil {
			missing--
			p.live += length
			p.objects++
			if marks.young[id] {
				p.young += length
			}
		}
		return nil
	}, &id, &packID, &length)
	if err == nil && missing > 0 {
		err = refuseDamaged(errs.Corrupt.Errorf("%d objects are missing; %s", missing, verifyRemedy))
	}
	return dead, err
}

// mark marks all that checkpoints and pins need, and all that is younger than the grace period. A young tree keeps the
// old objects below it, because a batch that finds a tree stored relies on everything below it.
func (c *collection) mark(ctx context.Context, v tenantStore, marks *marks) error {
	roots, err := v.readRoots(ctx)
	if err != nil {
		return err
	}
	if err := checkNoDamage(roots.damage); err != nil {
		return err
	}
	young, err := sqldb.Column[objectID](v.db.Query(ctx,
		`SELECT id FROM objects WHERE tenant = ? AND pack IN (SELECT id FROM packs WHERE tenant = ? AND created > ?)`, v.tenant, v.tenant, c.cutoff))
	if err != nil {
		return err
	}
	marks.visit = nil
	if err := marks.findLarge(ctx, v); err != nil {
		return err
	}
	for _, h := range roots.owners {
		if err := marks.walk(ctx, h.roots...); err != nil {
			return err
		}
	}
	marks.visit = func(id objectID) error { marks.young[id] = true; return nil }
	return marks.walk(ctx, young...)
}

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

const (
	// Tidy rewrites a pack once a quarter of it is garbage.
	wasteShare = 4
	// Inline packs move to the bucket once there are this many bytes of them, to keep the database small.
	maxInlineTotal = 4 << 20
)

// compact removes the packs that hold no live object, and then rewrites those with enough garbage. A commit never
// points an object at an old pack, so writers need not wait for this.
func (c *collection) compact(ctx context.Context, v tenantStore, packs []*packUse) error {
	identity, err := v.Identity(ctx)
	if err != nil {
		return err
	}
	// Rewriting another store's pack would free nothing.
	packs = slices.DeleteFunc(packs, func(p *packUse) bool {
		return p.created > c.cutoff || p.objects > 0 && !v.ownsPack(identity, p.name)
	})
	var inline, bytes int64
	for _, p := range packs {
		if p.name == "" {
			inline += p.live
		}
	}
	// The empty ones go first, since on a full disk they make the room for the rest.
	groups := [][]*packUse{nil, nil}
	for _, p := range packs {
		switch waste := p.size - p.live; {
		case p.objects == 0:
			groups[0] = append(groups[0], p)
		case waste > 0 && (c.thorough || waste >= p.size/wasteShare), p.name == "" && inline > maxInlineTotal:
			if bytes >= packTarget {
				groups, bytes = append(groups, nil), 0
			}
			groups[len(groups)-1] = append(groups[len(groups)-1], p)
			bytes += p.live
		}
	}
	for _, group := range groups {
		if err := c.replace(ctx, v, identity, group); err != nil {
			return err
		}
	}
	return nil
}

// replace copies the live objects of some packs into new ones, and removes the old packs. One that is another
// store's only leaves the index.
func (c *collection) replace(ctx context.Context, v tenantStore, identity record.Identity, old []*packUse) error {
	if len(old) > 0 && !c.dryRun {
		if err := v.repack(ctx, old); err != nil {
			return err
		}
	}
	for _, p := range old {
		if !v.ownsPack(identity, p.name) {
			continue
		}
		if err := c.removePack(ctx, p.name); err != nil {
			return err
		}
		c.report.Packs++
		c.report.FreedBytes += p.size - p.live
	}
	return nil
}

func (v tenantStore) repack(ctx context.Context, old []*packUse) error {
	sweeps, err := countSweeps(ctx, v.db, v.tag())
	if err != nil {
		return err
	}
	var (
		ids     []int64
		created int64
	)
	for _, p := range old {
		ids, created = append(ids, p.id), max(created, p.created)
	}
	live, err := v.objectsIn(ctx, v.db, ids)
	if err != nil {
		return err
	}
	prefix, err := v.packPrefix(ctx)
	if err != nil {
		return err
	}
	packer := &packer{store: v, prefix: prefix}
	defer packer.discard(ctx)
	bucket := v.freshBucket()
	for _, id := range live {
		if err := v.copyFrames(ctx, bucket, packer, id); err != nil {
			return explainDamage(id, err)
		}
	}
	s, err := packer.seal(ctx)
	if err != nil {
		return err
	}
	err = v.db.Write(ctx, sqldb.Synced, func(tx sqldb.Tx) error {
		if err := v.lockObjectsUnlessSwept(ctx, tx, sweeps, false); err != nil {
			return err
		}
		if err := v.index(ctx, tx, s, created); err != nil {
			return err
		}
		// The old packs' files are deleted next, so make sure that no object is still in them.
		left, err := v.objectsIn(ctx, tx, ids)
		if err != nil {
			return err
		}
		if len(left) > 0 {
			return errs.Conflict.Errorf("a pack came into use while it was being rewritten; run gc again")
		}
		return deleteRows(ctx, tx, "packs", v.tenant, ids, plainKey)
	})
	packer.afterCommit(s, err)
	return err
}

// objectsIn returns the objects in some packs, in the order in which they are stored. The ids in packs must be sorted.
func (v tenantStore) objectsIn(ctx context.Context, q sqldb.Querier, packs []int64) (ids []objectID, err error) {
	var (
		id objectID
		in int64
	)
	err = q.Query(ctx, `SELECT id, pack FROM objects WHERE tenant = ? AND pack BETWEEN ? AND ? ORDER BY pack, start`,
		v.tenant, packs[0], packs[len(packs)-1]).Each(func() error {
		if _, ok := slices.BinarySearch(packs, in); ok {
			ids = append(ids, id)
		}
		return nil
	}, &id, &in)
	return ids, err
}

// copyFrames copies an object without compressing it again, and checks it on the way.
func (v tenantStore) copyFrames(ctx context.Context, bucket pack.Bucket, to *packer, id objectID) error {
	frames, at, err := v.openFrames(ctx, bucket, id)
	if err != nil {
		return err
	}
	defer frames.Close()
	return to.put(ctx, func(w *pack.Writer) ([]written, error) {
		start := w.Size()
		_, err := v.checkFrames(io.TeeReader(frames, w), id, at.size)
		return []written{writtenSince(w, start, id, at.size)}, err
	})
}
