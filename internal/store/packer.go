package store

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/store/sqldb"
)

const (
	// A pack is sealed once it passes packTarget. What one blob adds is never split, so a pack can be larger.
	packTarget       = 64 << 20
	parallelSeals    = 4
	rowsPerStatement = 64
)

// A packer writes objects into new packs. A goroutine has a pack to itself while it writes one blob or tree, so that a long
// stream blocks nobody, and a failed one can be cut off again.
type packer struct {
	store  tenantStore
	prefix string // see [Store.packPrefix]

	mu      sync.Mutex
	objects map[objectID]placed
	broken  map[objectID]bool // those of objects that failed a read, and may be put again
	packs   []*pack.Writer
	idle    []*pack.Writer
}

type placed struct {
	span
	pack *pack.Writer
}

// written is an object that was just written to a pack.
type written struct {
	span
	id objectID
}

// writtenSince describes the object that lies between start and the end of w.
func writtenSince(w *pack.Writer, start int64, id objectID, size int64) written {
	return written{span{start, w.Size() - start, size}, id}
}

// find returns the place of an object that is not committed yet. A nil packer has none.
func (p *packer) find(id objectID) (placed, bool) {
	if p == nil {
		return placed{}, false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	at, ok := p.objects[id]
	return at, ok
}

// findWhole is find, but passes over an object that failed a read.
func (p *packer) findWhole(id objectID) (placed, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	at, ok := p.objects[id]
	return at, ok && !p.broken[id]
}

func (p *packer) markBroken(id objectID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.broken == nil {
		p.broken = map[objectID]bool{}
	}
	p.broken[id] = true
}

// put calls write for the frames of an object, which it returns last, after any chunks that it wrote for it. The frames
// are kept unless write fails or returns nothing, or another goroutine was quicker with the same object.
func (p *packer) put(ctx context.Context, write func(*pack.Writer) ([]written, error)) error {
	w := p.take()
	start := w.Size()
	objects, err := write(w)
	if err != nil || len(objects) == 0 || !p.place(w, objects) {
		w.Rewind(start)
	}
	if w.Size() >= packTarget {
		_, errSeal := w.Seal(ctx)
		return errors.Join(err, errSeal)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, w)
	return err
}

func (p *packer) take() *pack.Writer {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		w := p.idle[last]
		p.idle = p.idle[:last]
		return w
	}
	w := pack.NewWriter(p.store.bucket, p.prefix+p.store.tag()+"-"+randomHex(16)+packSuffix)
	p.packs = append(p.packs, w)
	return w
}

const packSuffix = ".pack"

func (p *packer) place(w *pack.Writer, objects []written) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	id := objects[len(objects)-1].id
	if _, known := p.objects[id]; known && !p.broken[id] {
		return false
	}
	delete(p.broken, id)
	if p.objects == nil {
		p.objects = map[objectID]placed{}
	}
	for _, o := range objects {
		p.objects[o.id] = placed{o.span, w}
	}
	return true
}

// sealedPacks are packs that are durable and ready to be indexed, with their objects.
type sealedPacks struct {
	packs   []*pack.Writer
	inline  [][]byte // for each pack, its content or nil
	objects map[objectID]placed
	order   []objectID // sorted, which is quickest to insert and keeps transactions from deadlock
	bytes   int64
}

// seal makes the packs durable. It must not overlap with put.
func (p *packer) seal(ctx context.Context) (sealedPacks, error) {
	p.mu.Lock()
	out := sealedPacks{objects: p.objects}
	p.idle = nil
	p.mu.Unlock()
	for _, at := range out.objects {
		out.bytes += at.length
		if !slices.Contains(out.packs, at.pack) {
			out.packs = append(out.packs, at.pack)
		}
	}
	out.inline = make([][]byte, len(out.packs))
	var group errgroup.Group
	group.SetLimit(parallelSeals)
	for i, w := range out.packs {
		group.Go(func() (err error) {
			out.inline[i], err = w.Seal(ctx)
			return err
		})
	}
	out.order = slices.AppendSeq(make([]objectID, 0, len(out.objects)), maps.Keys(out.objects))
	slices.SortFunc(out.order, objectID.compare)
	return out, group.Wait()
}

// afterCommit is told how the transaction that indexed some packs ended. If it succeeded, or may have, discard must no
// longer remove those packs.
func (p *packer) afterCommit(s sealedPacks, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil || errors.Is(err, sqldb.ErrInDoubt) {
		p.packs = slices.DeleteFunc(p.packs, func(w *pack.Writer) bool { return slices.Contains(s.packs, w) })
	}
	if err == nil {
		p.objects = nil
	}
}

// discard removes the packs that were not indexed. One that it cannot remove is left for GC.
func (p *packer) discard(ctx context.Context) {
	p.mu.Lock()
	packs := p.packs
	p.objects, p.packs, p.idle = nil, nil, nil
	p.mu.Unlock()
	for _, w := range packs {
		_ = w.Discard(ctx)
	}
}

// insertPacks returns the id that each pack was given.
func (v tenantStore) insertPacks(ctx context.Context, tx sqldb.Tx, s sealedPacks, created int64) (map[*pack.Writer]int64, error) {
	ids := make(map[*pack.Writer]int64, len(s.packs))
	for i, w := range s.packs {
		var name, data any = w.Name(), nil
		if s.inline[i] != nil {
			name, data = nil, s.inline[i]
		}
		var id int64
		// The name is there already if an earlier commit was in doubt, and went through.
		_, err := tx.Query(ctx, `INSERT INTO packs (tenant, name, size, created, data) VALUES (?, ?, ?, ?, ?)
			ON CONFLICT (name) WHERE name IS NOT NULL DO UPDATE SET created = excluded.created RETURNING id`,
			v.tenant, name, w.Size(), created, data).One(&id)
		if err != nil {
			return nil, err
		}
		ids[w] = id
	}
	return ids, nil
}

// index adds sealed packs and their objects to the index. The newest copy of an object wins, which is how a damaged one
// is repaired.
func (v tenantStore) index(ctx context.Context, tx sqldb.Tx, s sealedPacks, created int64) error {
	packIDs, err := v.insertPacks(ctx, tx, s, created)
	if err != nil {
		return err
	}
	var args []any
	var tenant any = append([]byte{}, v.tenant...)
	for ids := range slices.Chunk(s.order, rowsPerStatement) {
		args = args[:0]
		for i := range ids {
			at := s.objects[ids[i]]
			args = append(args, tenant, ids[i][:], at.size, packIDs[at.pack], at.start, at.length)
		}
		err := tx.Exec(ctx, `INSERT INTO objects VALUES `+sqldb.Repeat("(?,?,?,?,?,?)", len(ids))+` ON CONFLICT (tenant, id) DO UPDATE
			SET size = excluded.size, pack = excluded.pack, start = excluded.start, length = excluded.length`, args...)
		if err != nil {
			return err
		}
	}
	return nil
}

// deleteRows removes the tenant's rows with these ids from a table.
func deleteRows[ID any](ctx context.Context, tx sqldb.Tx, table, tenant string, ids []ID, key func(ID) any) error {
	for part := range slices.Chunk(ids, rowsPerStatement) {
		args := []any{tenant}
		for _, id := range part {
			args = append(args, key(id))
		}
		if err := tx.Exec(ctx, `DELETE FROM `+table+` WHERE tenant = ? AND id IN (`+sqldb.Repeat("?", len(part))+`)`, args...); err != nil {
			return err
		}
	}
	return nil
}

func objectKey(id objectID) any  { return id[:] }
func plainKey[ID any](id ID) any { return id }
