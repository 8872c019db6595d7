package pack

import (
	"bytes"
	"context"
	"errors"
	"io"

	lru "github.com/hashicorp/golang-lru/v2"
)

// ErrMissing says that a bucket, which could be reached, lacks a pack.
var ErrMissing = errors.New("its pack is missing")

// ErrNoBucket is wrapped by the failure to read from a bucket that does not exist, or not yet.
var ErrNoBucket = errors.New("the first write makes it")

// A Bucket holds packs, which never change once sealed. But for [ErrMissing] and a context's own
// error, a failure is errs.Unavailable.
type Bucket interface {
	// Create starts a pack under a name that was never used.
	Create(name string) (Draft, error)

	// Replace writes a small file beside the packs, in one step. It need not survive a power cut.
	Replace(ctx context.Context, name string, content []byte) error

	// Open reads a range of a sealed pack. The range ends early where the pack does.
	Open(ctx context.Context, name string, start, length int64) (io.ReadCloser, error)

	// List returns the size of each pack by its name. Drafts may be among them.
	List(ctx context.Context) (map[string]int64, error)

	// Remove deletes a pack. Removing one that does not exist succeeds.
	Remove(ctx context.Context, name string) error

	Ping(ctx context.Context) error
	Close() error
}

// A Draft is a pack that is being written.
type Draft interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	Truncate(size int64) error

	// Seal makes the first size bytes durable, and readable through [Bucket.Open].
	Seal(ctx context.Context, size int64) error
}

// classified is a stream whose failures, other than its end, go through explain.
type classified struct {
	io.Reader
	io.Closer
	explain func(error) error
}

func (c classified) Read(p []byte) (int, error) {
	n, err := c.Reader.Read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // A wrapped EOF is a broken connection.
		err = c.explain(err)
	}
	return n, err
}

const (
	blockSize    = 1 << 20
	cachedBlocks = 16
)

// ReadAhead returns a bucket that fetches small ranges by the block, and keeps the last few blocks.
// Files are restored in about the order in which they were packed, so one request serves hundreds.
func ReadAhead(bucket Bucket) Bucket {
	blocks, _ := lru.New[blockKey, []byte](cachedBlocks) // It fails only for a size below one.
	return readAhead{Bucket: bucket, blocks: blocks}
}

type readAhead struct {
	Bucket
	blocks *lru.Cache[blockKey, []byte]
}

type blockKey struct {
	name  string
	start int64
}

func (r readAhead) Open(ctx context.Context, name string, start, length int64) (io.ReadCloser, error) {
	within := start % blockSize
	if start < 0 || length <= 0 || length > blockSize-within {
		return r.Bucket.Open(ctx, name, start, length)
	}
	key := blockKey{name, start - within}
	block, ok := r.blocks.Get(key)
	if !ok {
		source, err := r.Bucket.Open(ctx, name, key.start, blockSize)
		if err != nil {
			return nil, err
		}
		defer source.Close()
		if block, err = io.ReadAll(io.LimitReader(source, blockSize)); err != nil {
			return nil, err
		}
		r.blocks.Add(key, block)
	}
	return io.NopCloser(io.NewSectionReader(bytes.NewReader(block), within, length)), nil
}
