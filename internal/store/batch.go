package store

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
)

const (
	// A batch keeps this many entries of its trees decoded, since the next edit will ask for them.
	maxFreshEntries = 20_000
	discardTimeout  = 5 * time.Second
)

// A batch implements checkpoint.Batch.
type batch struct {
	store  tenantStore
	unlock func()
	sweeps int64 // how often the tenant had been swept when the batch began
	closed atomic.Bool
	packer packer
	stored existenceCache
	// readBack returns the packs with nothing cached from before the batch, in which to check stored chunks.
	readBack func() pack.Bucket

	mu           sync.Mutex
	fresh        map[tree.Hash]tree.Tree
	freshEntries int
	unclaimed    int64 // bytes that were committed, and are not yet counted towards a checkpoint
}

func (v tenantStore) Begin(ctx context.Context) (checkpoint.Batch, error) {
	prefix, err := v.packPrefix(ctx)
	if err != nil {
		return nil, err
	}
	unlock, err := v.holdOffSweeps(ctx)
	if err != nil {
		return nil, err
	}
	sweeps, err := countSweeps(ctx, v.db, v.tag())
	if err != nil {
		unlock()
		return nil, err
	}
	return &batch{
		store: v, unlock: unlock, sweeps: sweeps, packer: packer{store: v, prefix: prefix}, stored: existenceCache{store: v},
		readBack: sync.OnceValue(v.freshBucket), fresh: map[tree.Hash]tree.Tree{},
	}, nil
}

func (b *batch) usable(ctx context.Context) error {
	if b.closed.Load() {
		return errs.Internal.Errorf("a batch was used after it was closed")
	}
	return ctx.Err()
}

func (b *batch) has(ctx context.Context, id objectID) (size int64, ok bool, err error) {
	if err := b.usable(ctx); err != nil {
		return 0, false, err
	}
	if at, ok := b.packer.findWhole(id); ok {
		return at.size, true, nil
	}
	return b.stored.has(ctx, id)
}

func (b *batch) HasBlob(ctx context.Context, hash tree.Hash) (int64, bool, error) {
	return b.has(ctx, blobID(hash))
}

func (b *batch) HasTree(ctx context.Context, hash tree.Hash) (bool, error) {
	if hash == tree.Empty {
		return true, nil
	}
	if _, ok, err := b.has(ctx, treeID(hash)); !ok {
		return false, err
	}
	damaged, err := b.stored.damage(ctx)
	if err != nil || len(damaged) == 0 {
		return err == nil, err
	}
	// A tree with damage below it counts as absent. The caller then offers its content again, which repairs the damage.
	err = newWalker(b.Tree, func(id objectID) error {
		if _, healed := b.packer.findWhole(id); damaged[id] && !healed {
			return errs.Corrupt
		}
		return nil
	}).walk(ctx, treeID(hash))
	if errors.Is(err, errs.Corrupt) {
		return false, nil
	}
	return err == nil, err
}

func (b *batch) put(ctx context.Context, id objectID, content []byte, level pack.Level) error {
	if _, ok, err := b.has(ctx, id); ok || err != nil {
		return err
	}
	if !id.isTree() && len(content) >= pack.FrameSize {
		_, _, err := b.putChunked(ctx, bytes.NewReader(content), level)
		return err
	}
	return b.packer.put(ctx, func(w *pack.Writer) ([]written, error) {
		start := w.Size()
		err := b.store.codec.Encode(w, content, level)
		return []written{writtenSince(w, start, id, int64(len(content)))}, err
	})
}

func (b *batch) PutBytes(ctx context.Context, data []byte) (tree.Hash, error) {
	hash := tree.Sum(data)
	return hash, b.put(ctx, blobID(hash), data, pack.Normal)
}

func (b *batch) PutBlob(ctx context.Context, r io.Reader) (hash tree.Hash, size int64, err error) {
	return b.putStream(ctx, r, pack.Normal, true)
}

func (b *batch) PutFirst(ctx context.Context, r io.Reader, expected int64) (hash tree.Hash, size int64, err error) {
	return b.putStream(ctx, r, pack.Fast, expected >= chunkFirstFrom)
}

// putStream stores a blob. Chunked says whether a large one is cut into chunks.
func (b *batch) putStream(ctx context.Context, r io.Reader, level pack.Level, chunked bool) (hash tree.Hash, size int64, err error) {
	buffer := b.store.codec.Borrow()
	defer b.store.codec.Return(buffer)
	part, err := readFrame(r, buffer)
	switch {
	case err != nil:
		return hash, 0, err
	case len(part) < pack.FrameSize:
		hash = tree.Sum(part)
		return hash, int64(len(part)), b.put(ctx, blobID(hash), part, level)
	case chunked:
		return b.putChunked(ctx, io.MultiReader(bytes.NewReader(part), r), level)
	}
	err = b.packer.put(ctx, func(w *pack.Writer) ([]written, error) {
		start := w.Size()
		if hash, size, err = b.writeFrames(ctx, w, buffer, r, level); err != nil {
			return nil, err
		}
		if _, known, err := b.has(ctx, blobID(hash)); known || err != nil {
			return nil, err
		}
		return []written{writtenSince(w, start, blobID(hash), size)}, nil
	})
	return hash, size, err
}

// writeFrames encodes the full frame that is in buffer, and then the rest of r. It returns the hash and size of both.
func (b *batch) writeFrames(ctx context.Context, w io.Writer, buffer *pack.Buffer, r io.Reader, level pack.Level) (hash tree.Hash, size int64, err error) {
	sum := sha256.New()
	for part := buffer[:pack.FrameSize]; ; {
		sum.Write(part)
		size += int64(len(part))
		if err := errors.Join(b.usable(ctx), b.store.codec.Encode(w, part, level)); err != nil {
			return hash, 0, err
		}
		if len(part) < pack.FrameSize {
			return tree.Hash(sum.Sum(nil)), size, nil
		}
		if part, err = readFrame(r, buffer); err != nil {
			return hash, 0, err
		}
	}
}

// readFrame returns less than a frame only at the end of r. io.ReadFull would not do, as it hides
// whether io.ErrUnexpectedEOF is its own or that of a stream that broke.
func readFrame(r io.Reader, buffer *pack.Buffer) ([]byte, error) {
	filled := 0
	for filled < pack.FrameSize {
		n, err := r.Read(buffer[filled:pack.FrameSize])
		filled += n
		if err == io.EOF {
			break
		} else if err != nil {
			return nil, err
		}
	}
	return buffer[:filled], nil
}

func (b *batch) PutTree(ctx context.Context, t tree.Tree) (tree.Hash, error) {
	if len(t) == 0 {
		return tree.Empty, nil
	}
	encoded := t.Encode()
	// Decoding checks it, and gives a copy that the caller cannot change.
	decoded, err := tree.Decode(encoded)
	if err != nil {
		return tree.Hash{}, checkpoint.ErrInvalidEntry.Errorf("%v", err)
	}
	hash := tree.Sum(encoded)
	if err := b.put(ctx, treeID(hash), encoded, pack.Normal); err != nil {
		return tree.Hash{}, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.freshEntries < maxFreshEntries {
		b.fresh[hash] = decoded
		b.freshEntries += weight(decoded)
	}
	return hash, nil
}

// openPending reads an object that is in the batch and not yet committed.
func (b *batch) openPending(ctx context.Context, id objectID, at placed) (io.ReadCloser, error) {
	// Even a new blob can be damaged, since it may share chunks that were stored long ago.
	explain := func(err error) error {
		if errors.Is(err, errs.Corrupt) {
			b.packer.markBroken(id)
		}
		return b.store.recordDamage(ctx, id, err)
	}
	content, err := b.store.openContent(ctx, at.pack.Open(ctx, at.start, at.length), id.hash(), at.size, &b.packer)
	if err != nil {
		return nil, explain(err)
	}
	return &blobReader{ReadCloser: content, ctx: ctx, explain: explain}, nil
}

func (b *batch) Tree(ctx context.Context, hash tree.Hash) (tree.Tree, error) {
	b.mu.Lock()
	t, ok := b.fresh[hash]
	b.mu.Unlock()
	if ok {
		return t, nil
	}
	at, pending := b.packer.find(treeID(hash))
	if !pending {
		return b.store.Tree(ctx, hash)
	}
	r, err := b.openPending(ctx, treeID(hash), at)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	var encoded bytes.Buffer
	if _, err := encoded.ReadFrom(r); err != nil {
		return nil, err
	}
	return tree.Decode(encoded.Bytes())
}

func (b *batch) OpenBlob(ctx context.Context, hash tree.Hash) (io.ReadCloser, error) {
	if at, pending := b.packer.find(blobID(hash)); pending {
		return b.openPending(ctx, blobID(hash), at)
	}
	return b.store.OpenBlob(ctx, hash)
}

func (b *batch) CheckBlob(ctx context.Context, hash tree.Hash) error {
	return drain(b.OpenBlob(ctx, hash))
}

func (b *batch) Commit(ctx context.Context) error {
	return b.commit(ctx, func(sqldb.Tx, *int64) error { return nil })
}

// commit makes the packs durable, and then indexes them and calls finish in one transaction. Finish is given the number
// of bytes that the batch has added, and sets it to zero if it counts them towards a checkpoint.
func (b *batch) commit(ctx context.Context, finish func(tx sqldb.Tx, added *int64) error) error {
	if err := b.usable(ctx); err != nil {
		return err
	}
	s, err := b.packer.seal(ctx)
	if err != nil {
		return err
	}
	added := b.unclaimed + s.bytes
	err = b.store.db.Write(ctx, sqldb.Synced, func(tx sqldb.Tx) error {
		if err := b.store.lockObjectsUnlessSwept(ctx, tx, b.sweeps, true); err != nil {
			return err
		}
		if err := b.indexPacks(ctx, tx, s); err != nil {
			return err
		}
		return finish(tx, &added)
	})
	if err == nil {
		b.stored.forget()
		b.mu.Lock()
		for hash, t := range b.fresh {
			b.store.trees.add(b.store.tenant, hash, t) // The whole store may use them, now that they are committed.
		}
		clear(b.fresh)
		b.freshEntries, b.unclaimed = 0, added
		b.mu.Unlock()
	}
	b.packer.afterCommit(s, err)
	return err
}

// indexPacks adds sealed packs to the index, and clears the damage marks of the objects that they store afresh.
func (b *batch) indexPacks(ctx context.Context, tx sqldb.Tx, s sealedPacks) error {
	if len(s.order) == 0 {
		return nil
	}
	v := b.store
	now, err := v.now(ctx, tx)
	if err != nil {
		return err
	}
	if err := v.index(ctx, tx, s, now.UnixNano()); err != nil {
		return err
	}
	damaged, err := v.knownDamage(ctx, tx)
	if err != nil {
		return err
	}
	var healed []objectID
	for id := range damaged {
		if _, ok := b.packer.findWhole(id); ok {
			healed = append(healed, id)
		}
	}
	return deleteRows(ctx, tx, "damaged", v.tenant, healed, objectKey)
}

func (b *batch) Close() error {
	if !b.closed.Swap(true) {
		ctx, cancel := context.WithTimeout(context.Background(), discardTimeout)
		defer cancel()
		b.packer.discard(ctx)
		b.unlock()
	}
	return nil
}

// commitWith commits a batch, if there is one, and calls finish in the same transaction.
func (v tenantStore) commitWith(ctx context.Context, given checkpoint.Batch, finish func(tx sqldb.Tx, added *int64) error) error {
	if given == nil {
		return v.db.Write(ctx, sqldb.Synced, func(tx sqldb.Tx) error {
			if err := v.lockObjects(ctx, tx, v.tag(), true); err != nil {
				return err
			}
			return finish(tx, new(int64))
		})
	}
	b, ok := given.(*batch)
	if !ok || b.store.Store != v.Store || b.store.tenant != v.tenant {
		return errs.Internal.Errorf("the batch was not begun in this store")
	}
	return b.commit(ctx, finish)
}
