package pack

import (
	"bytes"
	"context"
	"io"
	"sync"
)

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
