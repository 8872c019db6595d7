package store

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"

	chunkers "github.com/PlakarKorp/go-cdc-chunkers"
	_ "github.com/PlakarKorp/go-cdc-chunkers/chunkers/fastcdc" // It registers chunkAlgorithm.

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/pack"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/errs"
)

// A blob of at least pack.FrameSize is cut into chunks, at places that depend only on the content nearby, so that a
// change or an insert makes few new ones. Each chunk is an ordinary blob, and the large blob is stored as a list of
// them, under the hash of its whole content. Large blobs of format 1 hold their content themselves, and so do
// those below chunkFirstFrom that PutFirst stored.
//
// Readers do not depend on where the cuts are. Other settings would only keep new blobs from sharing old chunks.
const (
	chunkAlgorithm = "fastcdc-v1.0.0"
	minChunk       = 32 << 10
	normalChunk    = 64 << 10
	maxChunk       = 192 << 10 // below pack.FrameSize, so a chunk is one frame and never a list

	// chunkFirstFrom is the size from which even a file's first version is cut into chunks. Chunks double the work, and
	// most files never change. A smaller file that does change is stored in full once more, and shares chunks from then on.
	chunkFirstFrom = 16 << 20

	// hashQueue is how many chunks the hashing of the whole blob may lag behind.
	hashQueue = 8
	// chunksPerQuery is how many chunks a reader looks up, and at most fetches from the bucket, at once.
	chunksPerQuery = 128
)

// putChunked stores a large blob. All that it adds goes into one pack, so a blob that fails, or turns out to be stored
// already, leaves nothing behind.
func (b *batch) putChunked(ctx context.Context, r io.Reader, level pack.Level) (hash tree.Hash, size int64, err error) {
	err = b.packer.put(ctx, func(w *pack.Writer) ([]written, error) {
		c := &chunkWriter{batch: b, pack: w, level: level, seen: map[tree.Hash]bool{}}
		if hash, size, err = c.writeChunks(ctx, r); err != nil {
			return nil, err
		}
		if _, known, err := b.has(ctx, blobID(hash)); known || err != nil {
			return nil, err
		}
		start := w.Size()
		err := b.store.codec.EncodeList(w, hash, size, c.chunks)
		return append(c.added, writtenSince(w, start, blobID(hash), size)), err
	})
	return hash, size, err
}

// A chunkWriter writes the chunks of one blob that the store lacks.
type chunkWriter struct {
	*batch
	pack  *pack.Writer
	level pack.Level

	chunks []tree.Hash
	seen   map[tree.Hash]bool
	added  []written
}

// writeChunks returns the hash and size of all that r gives. That hash is computed on another goroutine, since it takes
// as long as the hashes of the chunks.
func (c *chunkWriter) writeChunks(ctx context.Context, r io.Reader) (hash tree.Hash, size int64, err error) {
	chunker, err := chunkers.NewChunker(chunkAlgorithm, r, &chunkers.ChunkerOpts{MinSize: minChunk, NormalSize: normalChunk, MaxSize: maxChunk})
	if err != nil {
		return hash, 0, err
	}
	type part struct {
		buffer *pack.Buffer
		length int
	}
	codec := &c.store.codec
	parts, whole := make(chan part, hashQueue), make(chan tree.Hash)
	go func() {
		sum := sha256.New()
		for p := range parts {
			sum.Write(p.buffer[:p.length])
			codec.Return(p.buffer)
		}
		whole <- tree.Hash(sum.Sum(nil))
	}()
	err = chunker.Split(func(_, _ uint, chunk []byte) error {
		if len(chunk) == 0 {
			return nil
		}
		size += int64(len(chunk))
		buffer := codec.Borrow()
		parts <- part{buffer, copy(buffer[:], chunk)}
		return c.writeChunk(ctx, chunk)
	})
	close(parts)
	return <-whole, size, err
}

func (c *chunkWriter) writeChunk(ctx context.Context, chunk []byte) error {
	hash := tree.Sum(chunk)
	c.chunks = append(c.chunks, hash)
	if c.seen[hash] {
		return c.usable(ctx)
	}
	c.seen[hash] = true
	if stored, err := c.hasChunk(ctx, blobID(hash)); stored || err != nil {
		return err
	}
	start := c.pack.Size()
	err := c.store.codec.Encode(c.pack, chunk, c.level)
	c.added = append(c.added, writtenSince(c.pack, start, blobID(hash), int64(len(chunk))))
	return err
}

// hasChunk reports whether a chunk need not be stored. A failed read marks the large blob as damaged, and not the chunks
// at fault. So while any damage is known, a chunk counts only once it has been read back.
func (b *batch) hasChunk(ctx context.Context, id objectID) (bool, error) {
	if _, pending := b.packer.findWhole(id); pending {
		return true, b.usable(ctx)
	}
	if _, stored, err := b.has(ctx, id); !stored {
		return false, err
	}
	damaged, err := b.stored.damage(ctx)
	if err == nil && len(damaged) > 0 {
		_, err = b.store.checkObject(ctx, b.readBack(), id)
	}
	if errors.Is(err, errs.Corrupt) {
		return false, nil
	}
	return err == nil, err
}

// openContent reads a blob from its frames, and from its chunks if those frames are a list. Pending, which may be nil,
// has the chunks that are not committed yet.
func (v tenantStore) openContent(ctx context.Context, frames io.ReadCloser, hash tree.Hash, size int64, pending *packer) (io.ReadCloser, error) {
	content := v.codec.NewReader(frames, hash, size)
	chunks, err := content.Chunks()
	if err != nil {
		content.Close()
		return nil, err
	}
	if chunks != nil {
		content.ReadChunksFrom(&chunkReader{ctx: ctx, store: v, pending: pending, chunks: chunks, run: io.NopCloser(&bytes.Reader{})})
	}
	return content, nil
}

// A chunkReader gives the frames of some chunks, one after the other. It reads those that lie side by side in a pack as
// one run, which for S3 is one request.
type chunkReader struct {
	ctx     context.Context
	store   tenantStore
	pending *packer

	chunks []tree.Hash // those that are not opened yet
	places map[objectID]chunkPlace
	run    io.ReadCloser
}

type chunkPlace struct {
	pack          string // "" for a chunk that is inline, pending or missing
	start, length int64
}

func (r *chunkReader) Read(p []byte) (int, error) {
	for {
		n, err := r.run.Read(p)
		switch {
		case err != io.EOF || len(r.chunks) == 0: //nolint:errorlint // A wrapped EOF is a broken connection.
			return n, err
		case n > 0:
			return n, nil
		}
		next, count, err := r.openRun()
		if errors.Is(err, errs.Corrupt) {
			// This does not wrap err. A missing chunk is damage to the blob, while errNotIndexed says that the blob is missing.
			err = errs.Corrupt.Errorf("%s", chunkProblem(blobID(r.chunks[0]), err.Error()))
		}
		if err != nil {
			return 0, err
		}
		_ = r.run.Close() // It was read to its end.
		r.run, r.chunks = next, r.chunks[count:]
	}
}

func (r *chunkReader) Close() error { return r.run.Close() }

func chunkProblem(chunk objectID, problem string) string {
	return "its chunk " + chunk.hash().String() + ": " + problem
}

// openRun opens the next chunks, and says how many.
func (r *chunkReader) openRun() (_ io.ReadCloser, count int, _ error) {
	first := blobID(r.chunks[0])
	if at, ok := r.pending.find(first); ok {
		return at.pack.Open(r.ctx, at.start, at.length), 1, nil
	}
	if _, ok := r.places[first]; !ok {
		if err := r.locate(r.chunks[:min(len(r.chunks), chunksPerQuery)]); err != nil {
			return nil, 0, err
		}
	}
	if run := r.places[first]; run.pack != "" {
		for count = 1; count < len(r.chunks); count++ {
			next := r.places[blobID(r.chunks[count])]
			if next.pack != run.pack || next.start != run.start+run.length {
				break
			}
			run.length += next.length
		}
		frames, err := r.store.cached.Open(r.ctx, run.pack, run.start, run.length)
		if !errors.Is(err, pack.ErrMissing) {
			return frames, count, err
		}
		r.places = nil // Compaction may have moved them.
	}
	frames, _, err := r.store.openFrames(r.ctx, r.store.cached, first)
	return frames, 1, err
}

// locate replaces r.places with the places of some chunks.
func (r *chunkReader) locate(chunks []tree.Hash) error {
	r.places = make(map[objectID]chunkPlace, len(chunks))
	args := []any{r.store.tenant}
	for _, hash := range chunks {
		r.places[blobID(hash)] = chunkPlace{}
	}
	// The last chunk fills up a short list, so that the database prepares one statement and not one for each length.
	for i := range chunksPerQuery {
		args = append(args, objectKey(blobID(chunks[min(i, len(chunks)-1)])))
	}
	var (
		id objectID
		at chunkPlace
	)
	return r.store.db.Query(r.ctx, `SELECT o.id, p.name, o.start, o.length FROM objects o JOIN packs p ON p.id = o.pack
		WHERE o.tenant = ? AND p.name IS NOT NULL AND o.start >= 0 AND o.length > 0 AND o.id IN (`+sqldb.Repeat("?", chunksPerQuery)+`)`, args...).
		Each(func() error {
			if _, pending := r.pending.find(id); !pending {
				r.places[id] = at
			}
			return nil
		}, &id, &at.pack, &at.start, &at.length)
}

// readChunks returns the chunks of a blob, or nil if it holds its content itself. It records no damage.
func (v tenantStore) readChunks(ctx context.Context, bucket pack.Bucket, id objectID) ([]tree.Hash, error) {
	frames, at, err := v.openFrames(ctx, bucket, id)
	if err != nil {
		return nil, err
	}
	content := v.codec.NewReader(frames, id.hash(), at.size)
	defer content.Close()
	return content.Chunks()
}

// largeBlobs returns the blobs that may be lists of chunks, each with the id of its pack.
func (v tenantStore) largeBlobs(ctx context.Context) (map[objectID]int64, error) {
	var (
		id     objectID
		packID int64
	)
	large := map[objectID]int64{}
	return large, v.db.Query(ctx, `SELECT id, pack FROM objects WHERE tenant = ? AND size >= ?`, v.tenant, pack.FrameSize).Each(func() error {
		if !id.isTree() {
			large[id] = packID
		}
		return nil
	}, &id, &packID)
}
