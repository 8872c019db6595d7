package store

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
)

const maxParallelChecks = 8

// A VerifyReport says what was checked. The store is whole if Damage is empty.
type VerifyReport struct {
	Checkpoints int      `json:"checkpoints"`
	Objects     int      `json:"objects"`
	Bytes       int64    `json:"bytes"`
	Damage      []Damage `json:"damage,omitempty"`
}

// A Damage is one thing that is missing or not as it was stored.
type Damage struct {
	Tenant      string   `json:"tenant,omitempty"`
	Kind        string   `json:"kind"`    // blob, tree, checkpoint, thread (a history), pin, record, audit or database
	Subject     string   `json:"subject"` // its hash, id or name
	Problem     string   `json:"problem"`
	Path        string   `json:"path,omitempty"`        // one place where a checkpoint has it
	Checkpoints []string `json:"checkpoints,omitempty"` // those that cannot be restored in full
	Harmless    bool     `json:"harmless,omitempty"`    // no checkpoint or pin depends on it, so GC still runs
}

// Verify reads everything back, while writers go on. Damage is in the report; an error means that it
// could not finish. An object that it finds damaged is stored afresh when it is next offered.
func (s *Store) Verify(ctx context.Context) (VerifyReport, error) {
	unlock, err := s.locks.Lock(ctx, maintenanceLock, record.Shared)
	if err != nil {
		return VerifyReport{}, err
	}
	defer unlock()
	return s.verify(ctx)
}

func (s *Store) verify(ctx context.Context) (report VerifyReport, err error) {
	faults, err := s.db.Check(ctx)
	if err != nil {
		return report, err
	}
	tenants, err := s.tenants(ctx)
	for i := 0; i < len(tenants) && err == nil; i++ {
		err = s.forTenant(tenants[i]).verifyTenant(ctx, &report)
	}
	if err == nil {
		err = s.verifyRows(ctx, &report)
	}
	if errors.Is(err, errs.Corrupt) {
		faults, err = append(faults, err.Error()), nil
	}
	for _, fault := range faults {
		report.Damage = append(report.Damage, Damage{Kind: "database", Subject: "tables", Problem: fault})
	}
	report.Damage = append(report.Damage, s.orphanedPacks()...)
	return report, err
}

// orphanedPacks reports folders of packs that belong to another store. They are the only sign that SQLite's file was
// deleted or emptied, and a new store made in its place.
func (s *Store) orphanedPacks() (damage []Damage) {
	own, ok := s.bucket.(pack.Folder)
	if !ok || s.options.Database != "" {
		return nil
	}
	dir, name := filepath.Split(string(own))
	entries, _ := os.ReadDir(dir) // The database in it was just read.
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), packFolderPrefix) && entry.Name() != name {
			damage = append(damage, Damage{
				Kind: "database", Subject: filepath.Join(dir, entry.Name()), Harmless: true,
				Problem: "the database that indexed these packs is gone; put back a backup of store.db, or delete them",
			})
		}
	}
	return damage
}

func (s *Store) verifyRows(ctx context.Context, report *VerifyReport) error {
	var (
		key  record.Key
		seq  int64
		body []byte
	)
	check := func(whole bool, kind, subject string) error {
		if !whole {
			report.Damage = append(report.Damage, Damage{Tenant: key.Tenant, Kind: kind, Subject: subject, Problem: "it fails its checksum", Harmless: true})
		}
		return ctx.Err()
	}
	err := s.db.Query(ctx, `SELECT kind, tenant, id, body FROM records_2`).Each(func() error {
		_, err := decodeRecord(key, body)
		return check(err == nil, "record", key.Kind+" "+key.ID)
	}, &key.Kind, &key.Tenant, &key.ID, &body)
	if err != nil {
		return err
	}
	return s.db.Query(ctx, `SELECT tenant, seq, body FROM audit`).Each(func() error {
		_, whole := auditLog{s}.decode(key.Tenant, seq, body)
		return check(whole, "audit", strconv.FormatInt(seq, 10))
	}, &key.Tenant, &seq, &body)
}

// An inspection finds a tenant's damaged objects.
type inspection struct {
	store   tenantStore
	indexed map[objectID]bool

	mu       sync.Mutex
	problems map[objectID]string
	lists    []objectID                       // the blobs that are lists of chunks
	chunks   map[objectID]bool                // the damaged objects that are chunks of those
	beneath  map[objectID]map[objectID]string // for a tree, the damaged objects that it reaches, with a path to each
}

func (v tenantStore) verifyTenant(ctx context.Context, report *VerifyReport) error {
	// Read the roots before the objects. Objects are only added meanwhile, so all that the roots need will be listed.
	c, err := v.readRoots(ctx)
	if err != nil {
		return err
	}
	report.Checkpoints += c.checkpoints
	report.Damage = append(report.Damage, c.damage...)
	marked, err := v.knownDamage(ctx, v.db)
	if err != nil {
		return err
	}
	in := &inspection{
		store: v, indexed: map[objectID]bool{}, problems: map[objectID]string{}, chunks: map[objectID]bool{},
		beneath: map[objectID]map[objectID]string{},
	}
	if err := in.readAll(ctx, report); err != nil {
		return err
	}
	if err := in.checkLists(ctx); err != nil {
		return err
	}
	damage, err := in.affectedCheckpoints(ctx, c.owners)
	if err != nil {
		return err
	}
	report.Damage = append(report.Damage, damage...)
	in.saveDamage(ctx, marked)
	return nil
}

// readAll reads every indexed object, in the order in which they lie in their packs.
func (in *inspection) readAll(ctx context.Context, report *VerifyReport) error {
	v := in.store
	var (
		ids    []objectID
		id     objectID
		length int64
	)
	err := v.db.Query(ctx, `SELECT id, length FROM objects WHERE tenant = ? ORDER BY pack, start`, v.tenant).Each(func() error {
		ids, in.indexed[id] = append(ids, id), true
		report.Objects++
		report.Bytes += length
		return nil
	}, &id, &length)
	if err != nil {
		return err
	}
	bucket := v.freshBucket()
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(min(runtime.GOMAXPROCS(0), maxParallelChecks))
	for part := range slices.Chunk(ids, pageRows) {
		group.Go(func() error {
			for _, id := range part {
				isList, err := v.checkObject(ctx, bucket, id)
				if err := in.note(id, err); err != nil {
					return err
				}
				if isList {
					in.mu.Lock()
					in.lists = append(in.lists, id)
					in.mu.Unlock()
				}
			}
			return nil
		})
	}
	return group.Wait()
}

// checkLists counts a blob as damaged if one of its chunks is. So a chunk is read once, however many blobs share it.
func (in *inspection) checkLists(ctx context.Context) error {
	bucket := in.store.freshBucket()
	for _, id := range in.lists {
		chunks, err := in.store.readChunks(ctx, bucket, id)
		if err := in.note(id, err); err != nil {
			return err
		}
		for _, hash := range chunks {
			chunk := blobID(hash)
			if !in.indexed[chunk] {
				in.problems[chunk] = errNotIndexed.Error()
			}
			if problem, bad := in.problems[chunk]; bad {
				in.problems[id], in.chunks[chunk] = chunkProblem(chunk, problem), true
			}
		}
	}
	return nil
}

// note records damage, and returns any other failure.
func (in *inspection) note(id objectID, err error) error {
	if !errors.Is(err, errs.Corrupt) {
		return err
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	in.problems[id] = err.Error()
	return nil
}

// damageBeneath returns the damaged objects at or beneath id, each with a path from there.
func (in *inspection) damageBeneath(ctx context.Context, id objectID) (map[objectID]string, error) {
	if !in.indexed[id] {
		in.problems[id] = errNotIndexed.Error()
	}
	if _, bad := in.problems[id]; bad {
		return map[objectID]string{id: ""}, nil
	}
	found, known := in.beneath[id]
	if known || !id.isTree() {
		return found, nil
	}
	t, err := in.store.readTree(ctx, in.store.cached, id.hash())
	if err != nil {
		return map[objectID]string{id: ""}, in.note(id, err)
	}
	for i := range t {
		child, ok := entryObject(&t[i])
		if !ok {
			continue
		}
		below, err := in.damageBeneath(ctx, child)
		if err != nil {
			return nil, err
		}
		if found == nil && len(below) > 0 {
			found = map[objectID]string{}
		}
		for bad, path := range below {
			found[bad] = t[i].Name
			if path != "" {
				found[bad] = tree.Join(t[i].Name, path)
			}
		}
	}
	in.beneath[id] = found
	return found, nil
}

// affectedCheckpoints returns each damaged object with the checkpoints that need it.
func (in *inspection) affectedCheckpoints(ctx context.Context, owners []rootOwner) ([]Damage, error) {
	needed := map[objectID]Damage{}
	for _, h := range owners {
		for _, root := range h.roots {
			found, err := in.damageBeneath(ctx, root)
			if err != nil {
				return nil, err
			}
			for id, path := range found {
				d := needed[id]
				d.Path = cmp.Or(d.Path, path)
				if n := len(d.Checkpoints); h.checkpoint != "" && (n == 0 || d.Checkpoints[n-1] != h.checkpoint) {
					d.Checkpoints = append(d.Checkpoints, h.checkpoint)
				}
				needed[id] = d
			}
		}
	}
	var all []Damage
	for _, id := range slices.SortedFunc(maps.Keys(in.problems), objectID.compare) {
		use, isNeeded := needed[id]
		if in.chunks[id] && !isNeeded {
			continue // The blobs that it is part of are reported.
		}
		d := in.store.damageTo(id.kind(), id.hash().String(), in.problems[id], use.Checkpoints...)
		d.Path, d.Harmless = use.Path, !isNeeded
		all = append(all, d)
	}
	return all, nil
}

// saveDamage replaces the damage marks from before the inspection with what it found. The report is valid even if the
// store cannot be written.
func (in *inspection) saveDamage(ctx context.Context, before map[objectID]bool) {
	if len(before) == 0 && len(in.problems) == 0 {
		return
	}
	v := in.store
	_ = v.db.Write(ctx, sqldb.Relaxed, func(tx sqldb.Tx) error {
		if err := deleteRows(ctx, tx, "damaged", v.tenant, slices.Collect(maps.Keys(before)), objectKey); err != nil {
			return err
		}
		for id := range in.problems {
			if err := v.markDamaged(ctx, tx, id); err != nil {
				return err
			}
		}
		return nil
	})
	v.damageFound.Add(1)
}
