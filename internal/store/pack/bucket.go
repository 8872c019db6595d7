package pack

import (
	"context"
	"errors"
	"io"
)

// ErrMissing says that a bucket, which could be reached, lacks a pack.
var ErrMissing = errors.New("its pack is missing")

// A Bucket holds packs, which never change once sealed. But for [ErrMissing] and a context's own
// error, a failure is errs.Unavailable.
type Bucket interface {
	// Create starts a pack under a name that was never used.
	Create(name string) (Draft, error)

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
