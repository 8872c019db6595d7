package store

import (
	"context"
	"slices"
	"sync"
)

const (
	// A batch that asks about few objects, as an edit's does, never reads the index in bulk.
	queriesBeforeBulk = 32
	// One page costs about as much as this many single queries, which bounds what bulk reading can waste.
	queriesPerPage = 32
	pageRows       = 1024
	maxListed      = 400_000
)

// An existenceCache tells a batch which objects the store has undamaged. It starts with one query for each object. As
// the queries mount up, it reads the tenant's index page by page in key order, and answers from memory for the part
// that it has read.
//
// Nothing leaves the index while a batch is open, so a yes stays true. A no can go stale, which only costs a second
// copy of the object.
type existenceCache struct {
	store tenantStore

	mu       sync.Mutex
	queries  int
	listed   []listedObject
	complete bool

	damaged     map[objectID]bool // replaced, never modified
	damageFound int64
}

type listedObject struct {
	id   objectID
	size int64
}

// damage returns the objects that are known to be damaged.
func (p *existenceCache) damage(ctx context.Context) (map[objectID]bool, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if found := p.store.damageFound.Load(); p.damaged == nil || found != p.damageFound {
		damaged, err := p.store.knownDamage(ctx, p.store.db)
		if err != nil {
			return nil, err
		}
		p.damaged, p.damageFound = damaged, found
	}
	return p.damaged, nil
}

func (p *existenceCache) has(ctx context.Context, id objectID) (size int64, ok bool, err error) {
	if damaged, err := p.damage(ctx); err != nil || damaged[id] {
		return 0, false, err
	}
	listed, covered, err := p.listing(ctx, id)
	if err != nil {
		return 0, false, err
	}
	if !covered {
		at, ok, err := p.store.lookup(ctx, p.store.db, id)
		return at.size, ok, err
	}
	i, ok := slices.BinarySearchFunc(listed, id, func(o listedObject, id objectID) int { return o.id.compare(id) })
	if !ok {
		return 0, false, nil
	}
	return listed[i].size, true, nil
}

// listing returns the part of the index that is in memory, and whether id falls within it.
func (p *existenceCache) listing(ctx context.Context, id objectID) (listed []listedObject, covered bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var last objectID
	if len(p.listed) > 0 {
		last = p.listed[len(p.listed)-1].id
	}
	if p.complete || id.compare(last) <= 0 {
		return p.listed, true, nil
	}
	p.queries++
	if p.queries < queriesBeforeBulk || p.queries%queriesPerPage != 0 || len(p.listed) >= maxListed {
		return nil, false, nil
	}
	var o listedObject
	before := len(p.listed)
	err = p.store.db.Query(ctx, `SELECT id, size FROM objects WHERE tenant = ? AND id > ? ORDER BY id LIMIT ?`, p.store.tenant, last[:], pageRows).
		Each(func() error { p.listed = append(p.listed, o); return nil }, &o.id, &o.size)
	p.complete = err == nil && len(p.listed)-before < pageRows
	return nil, false, err
}

// forget drops what a commit has made stale.
func (p *existenceCache) forget() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listed, p.complete, p.damaged = nil, false, nil
}
