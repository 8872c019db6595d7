package store

import (
	"context"
	"io"
	"slices"

	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
)

const (
	// Tidy rewrites a pack once a quarter of it is garbage.
	wasteShare = 4
	// Inline packs move to the bucket once there are this many bytes of them, to keep the database small.
	maxInlineTotal = 4 << 20
)

// compact removes the packs that hold no live object, and then rewrites those with enough garbage. A commit never
// points an object at an old pack, so writers need not wait for this.
func (c *collection) compact(ctx context.Context, v tenantStore, packs []*packUse) error {
	packs = slices.DeleteFunc(packs, func(p *packUse) bool { return p.created > c.cutoff })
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
		if err := c.replace(ctx, v, group); err != nil {
			return err
		}
	}
	return nil
}

// replace copies the live objects of some packs into new ones, and removes the old packs.
func (c *collection) replace(ctx context.Context, v tenantStore, old []*packUse) error {
	if len(old) > 0 && !c.dryRun {
		if err := v.repack(ctx, old); err != nil {
			return err
		}
	}
	for _, p := range old {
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
	packer := &packer{store: v}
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

// copyFrames copies an object without compressing it again, and checks it against its hash on the way.
func (v tenantStore) copyFrames(ctx context.Context, bucket pack.Bucket, to *packer, id objectID) error {
	frames, at, err := v.openFrames(ctx, bucket, id)
	if err != nil {
		return err
	}
	defer frames.Close()
	return to.put(ctx, func(w *pack.Writer) (objectID, int64, bool, error) {
		return id, at.size, true, drain(v.codec.NewReader(io.NopCloser(io.TeeReader(frames, w)), id.hash(), at.size), nil)
	})
}
