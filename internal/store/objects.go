package store

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
)

// A tenantStore is one tenant's part of the store. It implements checkpoint.Store.
type tenantStore struct {
	*Store
	tenant string
	db     sqldb.DB
}

// forTenant is for the store's own upkeep. That takes no turns, because a sweep queries beside its transaction.
func (s *Store) forTenant(tenant string) tenantStore { return tenantStore{s, tenant, s.db} }

// tag returns a short hash that stands for the tenant in the names of packs and locks.
func (v tenantStore) tag() string { return tree.Sum([]byte(v.tenant)).String()[:tagLength] }

const tagLength = 16

// An objectID is a letter for the kind of object, then its hash.
type objectID [1 + len(tree.Hash{})]byte

func blobID(hash tree.Hash) objectID { return objectID(append([]byte{'b'}, hash[:]...)) }
func treeID(hash tree.Hash) objectID { return objectID(append([]byte{'t'}, hash[:]...)) }

func (id objectID) hash() tree.Hash { return tree.Hash(id[1:]) }
func (id objectID) isTree() bool    { return id[0] == 't' }

func (id objectID) kind() string {
	if id.isTree() {
		return "tree"
	}
	return "blob"
}

func (id objectID) compare(other objectID) int { return bytes.Compare(id[:], other[:]) }

// Scan implements sql.Scanner.
func (id *objectID) Scan(value any) error {
	raw, ok := value.([]byte)
	if !ok || len(raw) != len(id) {
		return errors.New("an object's id has the wrong form")
	}
	*id = objectID(raw)
	return nil
}

// A span places an object in its pack.
type span struct {
	start, length int64
	size          int64 // of the content
}

var errNotIndexed = errs.Corrupt.Errorf("it is not in the store")

// explainDamage adds the object's name and a remedy to an error about damage.
func explainDamage(id objectID, err error) error {
	if errors.Is(err, errs.Corrupt) {
		return errs.Corrupt.Errorf("the %s %s is damaged: %w; %s", id.kind(), id.hash(), err, verifyRemedy)
	}
	return err
}

// openFrames returns an object as it is stored.
func (v tenantStore) openFrames(ctx context.Context, bucket pack.Bucket, id objectID) (io.ReadCloser, span, error) {
	// Compaction may move the object between the query and the read, so a missing pack counts only
	// if the index still names it.
	for missing := ""; ; {
		var (
			at           span
			name, inline []byte
		)
		found, err := v.db.Query(ctx, `SELECT o.start, o.length, o.size, p.name,
			CASE WHEN p.name IS NULL THEN substr(p.data, CAST(o.start + 1 AS INTEGER), CAST(o.length AS INTEGER)) END
			FROM objects o JOIN packs p ON p.id = o.pack WHERE o.tenant = ? AND o.id = ?`, v.tenant, id[:]).
			One(&at.start, &at.length, &at.size, &name, &inline)
		switch {
		case err != nil:
			return nil, at, err
		case !found:
			return nil, at, errNotIndexed
		case at.start < 0 || at.length < 0:
			return nil, at, errs.Corrupt.Errorf("its place in the index is impossible")
		case len(name) == 0:
			return io.NopCloser(bytes.NewReader(inline)), at, nil
		case string(name) == missing:
			return nil, at, errs.Corrupt.Errorf("%w (%s)", pack.ErrMissing, name)
		}
		frames, err := bucket.Open(ctx, string(name), at.start, at.length)
		if !errors.Is(err, pack.ErrMissing) {
			return frames, at, err
		}
		missing = string(name)
	}
}

// checkObject reads an object's own frames to their end. It reports whether they are a list, whose chunks it does not
// read. It records no damage.
func (v tenantStore) checkObject(ctx context.Context, bucket pack.Bucket, id objectID) (isList bool, err error) {
	frames, at, err := v.openFrames(ctx, bucket, id)
	if err != nil {
		return false, err
	}
	defer frames.Close()
	return v.checkFrames(frames, id, at.size)
}

func (v tenantStore) checkFrames(frames io.Reader, id objectID, size int64) (isList bool, err error) {
	content := v.codec.NewReader(io.NopCloser(frames), id.hash(), size)
	defer content.Close()
	chunks, err := content.Chunks()
	if err == nil && chunks == nil {
		_, err = io.Copy(io.Discard, content)
	}
	if err != nil {
		return false, err
	}
	// In a run of chunks, any more bytes would be taken for the next one's.
	if n, _ := frames.Read(make([]byte, 1)); n > 0 {
		return false, errs.Corrupt.Errorf("its place in the index is too long")
	}
	return chunks != nil, nil
}

// readTree reads a tree from its pack, bypassing the cache. It records no damage.
func (v tenantStore) readTree(ctx context.Context, bucket pack.Bucket, hash tree.Hash) (tree.Tree, error) {
	frames, at, err := v.openFrames(ctx, bucket, treeID(hash))
	if err != nil {
		return nil, err
	}
	content := v.codec.NewReader(frames, hash, at.size)
	defer content.Close()
	var encoded bytes.Buffer
	if _, err := encoded.ReadFrom(content); err != nil {
		return nil, err
	}
	return tree.Decode(encoded.Bytes())
}

// recordDamage is explainDamage, and also marks a damaged object in the index, so that the same content is stored
// afresh when it is next offered.
func (v tenantStore) recordDamage(ctx context.Context, id objectID, err error) error {
	if errors.Is(err, errs.Corrupt) && !errors.Is(err, errNotIndexed) {
		// The reader's error matters more, and the next read tries this again.
		_ = v.db.Write(ctx, sqldb.Relaxed, func(tx sqldb.Tx) error { return v.markDamaged(ctx, tx, id) })
		v.damageFound.Add(1)
	}
	return explainDamage(id, err)
}

func (v tenantStore) markDamaged(ctx context.Context, tx sqldb.Tx, id objectID) error {
	return tx.Exec(ctx, `INSERT INTO damaged VALUES (?, ?) ON CONFLICT DO NOTHING`, v.tenant, id[:])
}

func (v tenantStore) knownDamage(ctx context.Context, q sqldb.Querier) (map[objectID]bool, error) {
	var id objectID
	damaged := map[objectID]bool{}
	return damaged, q.Query(ctx, `SELECT id FROM damaged WHERE tenant = ?`, v.tenant).
		Each(func() error { damaged[id] = true; return nil }, &id)
}

// lookup returns an object's size and stored length, but not its place.
func (v tenantStore) lookup(ctx context.Context, q sqldb.Querier, id objectID) (at span, found bool, err error) {
	found, err = q.Query(ctx, `SELECT size, length FROM objects WHERE tenant = ? AND id = ?`, v.tenant, id[:]).One(&at.size, &at.length)
	return at, found, err
}

func (v tenantStore) Tree(ctx context.Context, hash tree.Hash) (tree.Tree, error) {
	if t, ok := v.trees.get(v.tenant, hash); ok || hash == tree.Empty {
		return t, nil
	}
	t, err := v.readTree(ctx, v.cached, hash)
	if err != nil {
		return nil, v.recordDamage(ctx, treeID(hash), err)
	}
	v.trees.add(v.tenant, hash, t)
	return t, nil
}

func (v tenantStore) OpenBlob(ctx context.Context, hash tree.Hash) (io.ReadCloser, error) {
	id := blobID(hash)
	explain := func(err error) error { return v.recordDamage(ctx, id, err) }
	frames, at, err := v.openFrames(ctx, v.cached, id)
	if err != nil {
		return nil, explain(err)
	}
	content, err := v.openContent(ctx, frames, hash, at.size, nil)
	if err != nil {
		return nil, explain(err)
	}
	return &blobReader{ReadCloser: content, ctx: ctx, explain: explain}, nil
}

func (v tenantStore) CheckBlob(ctx context.Context, hash tree.Hash) error {
	return drain(v.OpenBlob(ctx, hash))
}

func drain(r io.ReadCloser, err error) error {
	if err != nil {
		return err
	}
	defer r.Close()
	_, err = io.Copy(io.Discard, r)
	return err
}

// A blobReader stops when its context ends, and passes its first error through explain.
type blobReader struct {
	io.ReadCloser
	ctx     context.Context
	explain func(error) error
	err     error
}

func (r *blobReader) Read(p []byte) (n int, err error) {
	if r.err == nil {
		r.err = r.ctx.Err()
	}
	if r.err == nil {
		n, err = r.ReadCloser.Read(p)
		r.err = r.explain(err)
	}
	return n, r.err
}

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
	absent   []objectID // the first few that a query did not find, since a new object is asked about again when it is put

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
		return p.query(ctx, id)
	}
	i, ok := slices.BinarySearchFunc(listed, id, func(o listedObject, id objectID) int { return o.id.compare(id) })
	if !ok {
		return 0, false, nil
	}
	return listed[i].size, true, nil
}

func (p *existenceCache) query(ctx context.Context, id objectID) (size int64, ok bool, err error) {
	const maxAbsent = 32
	p.mu.Lock()
	absent := slices.Contains(p.absent, id)
	p.mu.Unlock()
	if absent {
		return 0, false, nil
	}
	at, ok, err := p.store.lookup(ctx, p.store.db, id)
	p.mu.Lock()
	defer p.mu.Unlock()
	if !ok && err == nil && len(p.absent) < maxAbsent {
		p.absent = append(p.absent, id)
	}
	return at.size, ok, err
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
	p.listed, p.complete, p.absent, p.damaged = nil, false, nil, nil
}

// maxCachedEntries bounds the cache of trees to about 13 MB.
const maxCachedEntries = 100_000

// A treeCache keeps the decoded trees that were used last.
type treeCache struct {
	mu      sync.Mutex
	lru     *simplelru.LRU[treeKey, tree.Tree]
	entries int
}

// The tenant is in the key so that knowing a hash does not give access to another's tree.
type treeKey struct {
	tenant string
	hash   tree.Hash
}

func newTreeCache() *treeCache {
	c := &treeCache{}
	// It fails only for a size below one.
	c.lru, _ = simplelru.NewLRU(maxCachedEntries, func(_ treeKey, t tree.Tree) { c.entries -= weight(t) })
	return c
}

// weight is what a tree counts towards maxCachedEntries. The cache's own bookkeeping counts as two entries.
func weight(t tree.Tree) int { return cap(t) + 2 }

func (c *treeCache) get(tenant string, hash tree.Hash) (tree.Tree, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lru.Get(treeKey{tenant, hash})
}

func (c *treeCache) add(tenant string, hash tree.Hash, t tree.Tree) {
	c.mu.Lock()
	defer c.mu.Unlock()
	key := treeKey{tenant, hash}
	if c.lru.Contains(key) {
		return
	}
	c.lru.Add(key, t)
	// The newest stays even if it is too large, or each lookup in a huge folder would decode it again.
	for c.entries += weight(t); c.entries > maxCachedEntries && c.lru.Len() > 1; {
		c.lru.RemoveOldest()
	}
}
