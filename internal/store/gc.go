package store

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
)

const (
	// maintenanceLock is exclusive for a collection, and shared for Verify.
	maintenanceLock = "upkeep"
	tidyInterval    = time.Hour
)

// GCOptions steer [Store.GC].
type GCOptions struct {
	Grace  time.Duration // objects stored more recently than this stay
	DryRun bool

	// First, if not nil, is called once the store is known to be whole, and before anything is collected.
	First func() error
}

// A GCReport says what was removed, or with DryRun what would be.
type GCReport struct {
	DryRun     bool  `json:"dry_run,omitempty"`
	Objects    int   `json:"objects"`
	Packs      int   `json:"packs"`     // removed or rewritten
	Leftovers  int   `json:"leftovers"` // files of processes that died
	FreedBytes int64 `json:"freed_bytes"`

	// WaitingBytes are not needed either, but stay for the grace period. A collection after WaitingUntil frees them all.
	WaitingBytes int64     `json:"waiting_bytes,omitempty"`
	WaitingUntil time.Time `json:"waiting_until,omitzero"`
}

// A collection is one run of the garbage collector.
type collection struct {
	store  *Store
	grace  time.Duration
	cutoff int64 // packs created after this are left alone
	dryRun bool
	// A thorough collection waits for open batches, and rewrites a pack that has any garbage in it.
	thorough bool
	report   GCReport
}

// GC removes every tenant's objects that no checkpoint or pin reaches. It first reads everything, and
// gives errs.Corrupt for a damaged store. It waits for open batches.
func (s *Store) GC(ctx context.Context, options GCOptions) (GCReport, error) {
	if options.Grace < 0 {
		return GCReport{}, errs.InvalidArgument.Errorf("the grace %s is negative", options.Grace)
	}
	if err := s.Mark(ctx); err != nil {
		return GCReport{}, err
	}
	unlock, err := s.locks.Lock(ctx, maintenanceLock, record.Exclusive)
	if err != nil {
		return GCReport{}, err
	}
	defer unlock()
	verified, err := s.verify(ctx)
	if err != nil {
		return GCReport{}, err
	}
	if err := checkNoDamage(verified.Damage); err != nil {
		return GCReport{}, err
	}
	if options.First != nil {
		if err := options.First(); err != nil {
			return GCReport{}, err
		}
	}
	return s.collect(ctx, options, true)
}

// Tidy is a cheaper GC that a server runs from time to time. It does nothing if any process has run it within the last
// hour, and passes over a tenant whose batches stay open. It reads only trees and the objects that it moves, and
// rewrites only packs with much garbage.
func (s *Store) Tidy(ctx context.Context, grace time.Duration) (GCReport, error) {
	if may, err := s.mayCollect(ctx); !may {
		return GCReport{}, err
	}
	unlock, err := s.locks.Try(maintenanceLock, record.Exclusive)
	if unlock == nil {
		return GCReport{}, err
	}
	defer unlock()
	due := false
	err = s.db.Write(ctx, sqldb.Relaxed, func(tx sqldb.Tx) error {
		now, err := s.now(ctx, tx)
		if err != nil {
			return err
		}
		// A time far ahead was written by a clock that has since been put right.
		due, err = tx.Query(ctx, `UPDATE meta SET tidied = ? WHERE tidied <= ? OR tidied > ? RETURNING 1`,
			now.UnixNano(), now.Add(-tidyInterval).UnixNano(), now.Add(tidyInterval).UnixNano()).One(new(int))
		return err
	})
	if err != nil || !due {
		return GCReport{}, err
	}
	return s.collect(ctx, GCOptions{Grace: max(grace, 0)}, false)
}

// TidyDue reports whether an hour has passed since any process tidied. It writes nothing.
func (s *Store) TidyDue(ctx context.Context) bool {
	var tidied int64
	now, errNow := s.now(ctx, s.db)
	_, err := s.db.Query(ctx, `SELECT tidied FROM meta`).One(&tidied)
	return errNow == nil && err == nil && now.Sub(time.Unix(0, tidied)).Abs() > tidyInterval
}

func refuseDamaged(cause error) error {
	return errs.Corrupt.Errorf("garbage is not collected from a damaged store: %w", cause)
}

// checkNoDamage refuses a collection if there is damage that a checkpoint or pin depends on.
func checkNoDamage(damage []Damage) error {
	for _, d := range damage {
		if !d.Harmless {
			return refuseDamaged(errs.Corrupt.Errorf("%s %s: %s; %s, and remove the sandboxes that it affects", d.Kind, d.Subject, d.Problem, verifyRemedy))
		}
	}
	return nil
}

func (s *Store) collect(ctx context.Context, options GCOptions, thorough bool) (GCReport, error) {
	now, err := s.now(ctx, s.db)
	if err != nil {
		return GCReport{}, err
	}
	tenants, err := s.tenants(ctx)
	if err != nil {
		return GCReport{}, err
	}
	c := &collection{store: s, grace: options.Grace, cutoff: now.Add(-options.Grace).UnixNano(), dryRun: options.DryRun, thorough: thorough}
	c.report.DryRun = options.DryRun
	// One tenant's damage does not let the others' garbage pile up.
	var damaged error
	for _, tenant := range tenants {
		if err := c.collectTenant(ctx, s.forTenant(tenant)); errors.Is(err, errs.Corrupt) {
			damaged = errors.Join(damaged, err)
		} else if err != nil {
			return c.report, err
		}
	}
	if damaged != nil {
		return c.report, damaged
	}
	if err := c.removeLeftovers(ctx); err != nil || c.dryRun {
		return c.report, err
	}
	return c.report, s.db.Shrink(ctx)
}

// removeLeftovers deletes this store's packs that the index does not name.
func (c *collection) removeLeftovers(ctx context.Context) error {
	s := c.store
	sizes, err := c.listBucket(ctx)
	if err != nil {
		return err
	}
	unnamed, err := withoutIndexed(ctx, s.db, slices.Collect(maps.Keys(sizes)))
	if err != nil {
		return err
	}
	identity, err := s.Identity(ctx)
	if err != nil {
		return err
	}
	byTag := map[string][]string{}
	for _, name := range unnamed {
		if _, tag := s.parsePackName(name); len(tag) == tagLength && strings.HasSuffix(name, packSuffix) && s.ownsPack(identity, name) {
			byTag[tag] = append(byTag[tag], name)
		}
	}
	for tag, names := range byTag {
		dead, err := c.abandoned(ctx, tag, names)
		if err != nil {
			return err
		}
		for _, name := range dead {
			if err := c.removePack(ctx, name); err != nil {
				return err
			}
			c.report.Leftovers++
			c.report.FreedBytes += sizes[name]
		}
	}
	return nil
}

// listBucket returns the size of each pack in the bucket. It refuses if a pack in use is missing: its name in the index
// may be what is damaged, and the real pack would then be deleted as a leftover. A thorough collection has verified all
// packs already.
func (c *collection) listBucket(ctx context.Context) (map[string]int64, error) {
	s := c.store
	if c.thorough {
		return s.bucket.List(ctx)
	}
	used, err := sqldb.Column[string](s.db.Query(ctx, `SELECT name FROM packs WHERE name IS NOT NULL AND id IN (SELECT pack FROM objects)`))
	if err != nil {
		return nil, err
	}
	sizes, err := s.bucket.List(ctx)
	if err != nil {
		return nil, err
	}
	for _, name := range used {
		if _, ok := sizes[name]; !ok {
			return nil, refuseDamaged(errs.Corrupt.Errorf("the pack %s is missing; %s", name, verifyRemedy))
		}
	}
	return sizes, nil
}

// abandoned returns those of the named packs that are not in the index, at a moment when no open batch could still add
// them.
func (c *collection) abandoned(ctx context.Context, tag string, names []string) (dead []string, err error) {
	s := c.store
	unlock, err := s.holdOffBatches(ctx, tag, c.thorough)
	if unlock == nil {
		return nil, err
	}
	defer unlock()
	if c.dryRun {
		return withoutIndexed(ctx, s.db, names)
	}
	err = s.db.Write(ctx, sqldb.Synced, func(tx sqldb.Tx) error {
		if err := s.beginSweep(ctx, tx, tag); err != nil {
			return err
		}
		dead, err = withoutIndexed(ctx, tx, names)
		return err
	})
	return dead, err
}

func withoutIndexed(ctx context.Context, q sqldb.Querier, names []string) ([]string, error) {
	var name string
	indexed := map[string]bool{}
	err := q.Query(ctx, `SELECT name FROM packs WHERE name IS NOT NULL`).Each(func() error { indexed[name] = true; return nil }, &name)
	return slices.DeleteFunc(names, func(name string) bool { return indexed[name] }), err
}

func (c *collection) removePack(ctx context.Context, name string) error {
	if c.dryRun || name == "" {
		return nil
	}
	// The database's address may have come to lead to a copy since the collection began.
	identity, err := c.store.readIdentity(ctx)
	if err != nil || !c.store.ownsPack(identity, name) {
		return err
	}
	return c.store.bucket.Remove(ctx, name)
}

// A rootOwner is a checkpoint or a pin, with the objects that it refers to directly.
type rootOwner struct {
	checkpoint string // "" for a pin
	roots      []objectID
}

// A rootSet is all the checkpoints and pins that keep a tenant's objects alive, with any damage found in their rows.
type rootSet struct {
	owners      []rootOwner
	checkpoints int
	damage      []Damage
}

func (s *Store) tenants(ctx context.Context) ([]string, error) {
	return sqldb.Column[string](s.db.Query(ctx, `SELECT tenant FROM threads UNION SELECT tenant FROM packs UNION SELECT tenant FROM pins_2
		UNION SELECT tenant FROM checkpoints ORDER BY 1`))
}

// readRoots reads a tenant's checkpoints and pins from one snapshot of the database, and checks their rows.
func (v tenantStore) readRoots(ctx context.Context) (c rootSet, err error) {
	err = v.db.Snapshot(ctx, func(q sqldb.Querier) error {
		newest, err := v.addCheckpointRoots(ctx, q, &c)
		if err != nil {
			return err
		}
		if err := v.checkHeads(ctx, q, &c, newest); err != nil {
			return err
		}
		return v.addPinRoots(ctx, q, &c)
	})
	return c, err
}

func (v tenantStore) damageTo(kind, subject, problem string, checkpoints ...string) Damage {
	return Damage{Tenant: v.tenant, Kind: kind, Subject: subject, Problem: problem, Checkpoints: checkpoints}
}

// addCheckpointRoots adds every checkpoint, and checks that each history is an unbroken chain. It returns the id of
// each history's last checkpoint.
func (v tenantStore) addCheckpointRoots(ctx context.Context, q sqldb.Querier, into *rootSet) (newest map[string]string, err error) {
	var (
		id, history string
		label, body []byte
	)
	newest = map[string]string{}
	report := func(id, problem string) { into.damage = append(into.damage, v.damageTo("checkpoint", id, problem, id)) }
	return newest, q.Query(ctx, `SELECT id, thread, label, body FROM checkpoints WHERE tenant = ? ORDER BY thread, seq`, v.tenant).Each(func() error {
		previous := newest[history]
		newest[history] = id
		into.checkpoints++
		c, _ := v.decodeCheckpoint(id, body)
		if c == nil {
			report(id, "its record fails its checksum")
			return nil
		}
		into.owners = append(into.owners, rootOwner{id, rootsOf(c)})
		switch wantLabel, _ := labelKey(c.Label).([]byte); {
		case c.History != history || string(wantLabel) != string(label):
			report(id, "it is filed under the wrong history or label")
		case c.Parent != previous && c.Parent != "":
			report(c.Parent, fmt.Sprintf("its record is missing, though it is the parent of %s", id))
		case c.Parent != previous:
			report(id, "it is out of order in its history")
		}
		return nil
	}, &id, &history, &label, &body)
}

func (v tenantStore) checkHeads(ctx context.Context, q sqldb.Querier, into *rootSet, newest map[string]string) error {
	var history, head string
	err := q.Query(ctx, `SELECT thread, head FROM threads WHERE tenant = ?`, v.tenant).Each(func() error {
		if head == "" {
			return nil
		}
		if head != newest[history] {
			into.damage = append(into.damage, v.damageTo("thread", history, fmt.Sprintf("the record of its head %s is missing", head), head))
		}
		delete(newest, history)
		return nil
	}, &history, &head)
	for history, id := range newest {
		into.damage = append(into.damage, v.damageTo("thread", history, "it has checkpoints but no head", id))
	}
	return err
}

func (v tenantStore) addPinRoots(ctx context.Context, q sqldb.Querier, into *rootSet) error {
	var (
		name string
		body []byte
	)
	return q.Query(ctx, `SELECT name, body FROM pins_2 WHERE tenant = ?`, v.tenant).Each(func() error {
		if roots, err := v.decodePin(name, body); err != nil {
			into.damage = append(into.damage, v.damageTo("pin", name, "it fails its checksum"))
		} else {
			into.owners = append(into.owners, rootOwner{roots: pinnedObjects(roots)})
		}
		return nil
	}, &name, &body)
}
