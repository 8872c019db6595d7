// Package pack stores many objects in few files, and reads them back.
//
// An object is a run of frames, which hold its content or a list of its chunks. A pack is a run of objects; the caller
// keeps the index. A [Reader] never yields a frame that fails its checksum, nor the last frame of an object that fails
// its hash.
package pack

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"hash"
	"hash/crc32"
	"io"
	"slices"
	"sync"

	"github.com/minio/minlz"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// FrameSize is the content of every frame but an object's last.
const FrameSize = 256 << 10

// A frame's header is the CRC-32 of the rest of the frame, the payload's length, and its encoding.
const (
	headerSize    = 9
	encodingPlain = 0
	encodingMinLZ = 1 // a quarter larger than the fastest zstd, in well under half the time
	encodingList  = 2
)

// A Codec makes and reads frames. Its zero value is ready, and it is safe for parallel use.
type Codec struct{ buffers sync.Pool }

// A Buffer holds a frame's content, or the frame.
type Buffer [FrameSize + FrameSize/4]byte

// Borrow returns a buffer with any content. Give it back with [Codec.Return].
func (c *Codec) Borrow() *Buffer {
	if b, ok := c.buffers.Get().(*Buffer); ok {
		return b
	}
	return new(Buffer)
}

// Return takes a buffer back.
func (c *Codec) Return(b *Buffer) { c.buffers.Put(b) }

// A Level says how hard to compress. A reader need not know it.
type Level int

// The levels.
const (
	Normal Level = minlz.LevelFastest
	Fast   Level = minlz.LevelSuperFast // a fifth larger, in three fifths of the time
)

// Encode writes content to w as frames.
func (c *Codec) Encode(w io.Writer, content []byte, level Level) error {
	buffer := c.Borrow()
	defer c.Return(buffer)
	for part := range slices.Chunk(content, FrameSize) {
		payload, encoding := minlz.TryEncode(buffer[headerSize:], part, int(level)), byte(encodingMinLZ)
		if payload == nil || len(payload) >= len(part) {
			payload, encoding = part, encodingPlain
		}
		if err := writeFrame(w, buffer[:headerSize+copy(buffer[headerSize:], payload)], encoding); err != nil {
			return err
		}
	}
	return nil
}

// writeFrame fills in the header of a frame, and writes it.
func writeFrame(w io.Writer, frame []byte, encoding byte) error {
	binary.LittleEndian.PutUint32(frame[4:], uint32(len(frame)-headerSize))
	frame[8] = encoding
	binary.LittleEndian.PutUint32(frame, crc32.ChecksumIEEE(frame[4:]))
	_, err := w.Write(frame)
	return err
}

// A Reader yields one object's content. Damage is errs.Corrupt, and other failures are the source's.
type Reader struct {
	codec          *Codec
	source         io.ReadCloser
	want           tree.Hash
	left           int64
	chunked        bool // the frames are those of its chunks, and so of any size
	sum            hash.Hash
	frame, content *Buffer
	ready          []byte
	err            error
}

// NewReader reads from source the object that has this hash and size. Closing it closes source.
func (c *Codec) NewReader(source io.ReadCloser, want tree.Hash, size int64) *Reader {
	return &Reader{codec: c, source: source, want: want, left: size, sum: sha256.New(), frame: c.Borrow(), content: c.Borrow()}
}

func (r *Reader) Read(p []byte) (int, error) {
	if len(r.ready) == 0 && r.err == nil {
		r.ready, r.err = r.next()
	}
	if len(r.ready) == 0 {
		return 0, r.err
	}
	n := copy(p, r.ready)
	r.ready = r.ready[n:]
	return n, nil
}

// next returns the content of the next frame, with io.EOF if it is the last.
func (r *Reader) next() ([]byte, error) {
	if r.left <= 0 {
		return r.finish(nil)
	}
	encoding, payload, err := r.readFrame()
	if err != nil {
		return nil, err
	}
	return r.accept(encoding, payload)
}

// accept is next for a frame that has been read.
func (r *Reader) accept(encoding byte, payload []byte) ([]byte, error) {
	content, err := r.decode(encoding, payload)
	if err != nil {
		return nil, err
	}
	if size := int64(len(content)); size == 0 || !r.chunked && size != min(r.left, FrameSize) {
		return nil, errs.Corrupt.Errorf("it has the wrong size")
	}
	r.sum.Write(content)
	r.left -= int64(len(content))
	if r.left > 0 {
		return content, nil
	}
	return r.finish(content)
}

// finish returns the last frame's content, if the object is whole.
func (r *Reader) finish(content []byte) ([]byte, error) {
	if r.left < 0 || tree.Hash(r.sum.Sum(nil)) != r.want {
		return nil, errs.Corrupt.Errorf("its content does not match its hash")
	}
	return content, io.EOF
}

func (r *Reader) readFrame() (encoding byte, payload []byte, _ error) {
	if err := r.fill(r.frame[:headerSize]); err != nil {
		return 0, nil, err
	}
	length := binary.LittleEndian.Uint32(r.frame[4:])
	if length > FrameSize {
		return 0, nil, errs.Corrupt.Errorf("a frame has an impossible length")
	}
	frame := r.frame[:headerSize+length]
	if err := r.fill(frame[headerSize:]); err != nil {
		return 0, nil, err
	}
	if binary.LittleEndian.Uint32(frame) != crc32.ChecksumIEEE(frame[4:]) {
		return 0, nil, errs.Corrupt.Errorf("a frame fails its checksum")
	}
	return frame[8], frame[headerSize:], nil
}

func (r *Reader) decode(encoding byte, payload []byte) ([]byte, error) {
	switch encoding {
	case encodingPlain:
		return payload, nil
	case encodingMinLZ:
		if size, err := minlz.DecodedLen(payload); err != nil || size > FrameSize {
			break
		}
		if content, err := minlz.Decode(r.content[:], payload); err == nil {
			return content, nil
		}
	}
	return nil, errs.Corrupt.Errorf("a frame cannot be decoded")
}

func (r *Reader) fill(p []byte) error {
	_, err := io.ReadFull(r.source, p)
	// A broken download can wrap the same errors, and is no sign of damage.
	if !errors.Is(err, errs.Unavailable) && (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)) {
		return errs.Corrupt.Errorf("its pack is cut short")
	}
	return err
}

// Close can be repeated.
func (r *Reader) Close() error {
	if r.frame == nil {
		return nil
	}
	r.codec.Return(r.frame)
	r.codec.Return(r.content)
	r.frame, r.content, r.ready, r.err = nil, nil, nil, io.ErrClosedPipe
	return r.source.Close()
}

const (
	// MaxInline is the largest pack that is handed back for the database to hold. There it shares the
	// commit's sync, where a file would need syncs of its own.
	MaxInline = 256 << 10
	flushSize = 1 << 20
)

// A Writer builds one pack. One goroutine writes at a time, while any may read.
type Writer struct {
	bucket Bucket
	name   string

	mu      sync.RWMutex
	draft   Draft // nil until the pack outgrows memory, and again once it is sealed
	created bool
	sealed  bool
	flushed int64
	tail    []byte
}

// NewWriter starts a pack, in memory.
func NewWriter(bucket Bucket, name string) *Writer { return &Writer{bucket: bucket, name: name} }

// Name returns the name that the pack has in the bucket, unless it is inline.
func (w *Writer) Name() string { return w.name }

// Size returns the bytes written so far.
func (w *Writer) Size() int64 {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.flushed + int64(len(w.tail))
}

// Write appends all of p or nothing. What was written before a failure is kept.
func (w *Writer) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.tail)+len(p) > flushSize {
		if err := w.flush(); err != nil {
			return 0, err
		}
	}
	w.tail = append(w.tail, p...)
	return len(p), nil
}

func (w *Writer) flush() error {
	if w.draft == nil {
		draft, err := w.bucket.Create(w.name)
		if err != nil {
			return err
		}
		w.draft, w.created = draft, true
	}
	if _, err := w.draft.WriteAt(w.tail, w.flushed); err != nil {
		return diskError(err)
	}
	w.flushed += int64(len(w.tail))
	w.tail = w.tail[:0]
	return nil
}

// Rewind takes back all but the first size bytes.
func (w *Writer) Rewind(size int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.flushed = min(w.flushed, size)
	w.tail = w.tail[:size-w.flushed]
	if w.draft != nil {
		// This only frees room: bytes past the pack's size are never read.
		_ = w.draft.Truncate(w.flushed)
	}
}

// Seal ends the pack. It returns the content of a small one, and makes any other durable in the
// bucket and returns nil. It can be repeated, also after a failure.
func (w *Writer) Seal(ctx context.Context) (inline []byte, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.sealed:
		return nil, nil
	case !w.created && len(w.tail) <= MaxInline:
		return append([]byte{}, w.tail...), nil
	}
	if err := w.flush(); err != nil {
		return nil, err
	}
	if err := w.draft.Seal(ctx, w.flushed); err != nil {
		return nil, err
	}
	w.draft.Close()
	w.draft, w.sealed, w.tail = nil, true, nil
	return nil, nil
}

// Open reads a range of what was written, before or after the seal.
func (w *Writer) Open(ctx context.Context, start, length int64) io.ReadCloser {
	return io.NopCloser(io.NewSectionReader(readerAt(func(p []byte, offset int64) (int, error) {
		return w.readAt(ctx, p, offset)
	}), start, length))
}

type readerAt func(p []byte, offset int64) (int, error)

func (f readerAt) ReadAt(p []byte, offset int64) (int, error) { return f(p, offset) }

func (w *Writer) readAt(ctx context.Context, p []byte, offset int64) (n int, err error) {
	w.mu.RLock()
	defer w.mu.RUnlock()
	if w.sealed {
		r, err := w.bucket.Open(ctx, w.name, offset, int64(len(p)))
		if err != nil {
			return 0, err
		}
		defer r.Close()
		return io.ReadFull(r, p)
	}
	if offset < w.flushed {
		if n, err = w.draft.ReadAt(p[:min(int64(len(p)), w.flushed-offset)], offset); err != nil || n == len(p) {
			return n, diskError(err)
		}
	}
	rest, err := bytes.NewReader(w.tail).ReadAt(p[n:], offset+int64(n)-w.flushed)
	return n + rest, err
}

// Discard removes a pack that nothing refers to.
func (w *Writer) Discard(ctx context.Context) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.draft != nil {
		w.draft.Close()
	}
	if !w.created {
		return nil
	}
	w.created = false
	return w.bucket.Remove(ctx, w.name)
}
