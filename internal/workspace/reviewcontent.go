package workspace

import (
	"bytes"
	"context"
	"errors"
	"io"

	"sandbox-mcp/internal/files/tree"
)

// A review is not kept open while a person reads it, since its batch holds off the garbage collector. Most of its
// content is in the store, and is read from there when it is wanted. The rest exists only while a review is open: merged
// files, the project's own versions, and the files of commits. That is copied out, a bounded part at a time.

const (
	// maxCopied is how many bytes [Workspace.CopyUnstored] copies before it starts on no further file.
	maxCopied = 16 << 20
	// maxCopiedFile is where the copy of one file is cut. That is past any size that is compared by line, or shown.
	maxCopiedFile = 32<<20 + 1
)

// ErrUnstored says that a file's content is neither in the store nor among the copies.
var ErrUnstored = errors.New("the content is not stored")

// Copies hold content of a review that the store lacks.
type Copies map[tree.Hash][]byte

// CopyUnstored copies what the store lacks of review.Files[first], and of the nearest files for as long as there is room.
func (w *Workspace) CopyUnstored(ctx context.Context, review *Review, first int) (Copies, error) {
	stored, err := w.Store.Begin(ctx)
	if err != nil {
		return nil, err
	}
	defer stored.Close()
	copies, size := Copies{}, 0
	for n := 0; n < 2*len(review.Files) && size < maxCopied; n++ {
		i := first + (n+1)/2
		if n%2 == 0 {
			i = first - n/2
		}
		if i < 0 || i >= len(review.Files) {
			continue
		}
		for _, e := range []tree.Entry{review.Files[i].Before, review.Files[i].After} {
			if e.Kind != tree.File {
				continue
			}
			_, has, err := stored.HasBlob(ctx, e.Hash)
			if err == nil && !has {
				copies[e.Hash], err = readBlob(ctx, review.sources[i], e.Hash)
			}
			if err != nil {
				return nil, err
			}
			size += len(copies[e.Hash])
		}
	}
	return copies, nil
}

func readBlob(ctx context.Context, objects tree.Objects, hash tree.Hash) ([]byte, error) {
	blob, err := objects.OpenBlob(ctx, hash)
	if err != nil {
		return nil, err
	}
	defer blob.Close()
	return io.ReadAll(io.LimitReader(blob, maxCopiedFile))
}

// ReadChange calls use with objects that hold both versions of a file of a review, or gives [ErrUnstored].
func (w *Workspace) ReadChange(ctx context.Context, file FileChange, copies Copies, use func(tree.Objects) error) error {
	stored, err := w.Store.Begin(ctx)
	if err != nil {
		return err
	}
	defer stored.Close()
	for _, e := range []tree.Entry{file.Before, file.After} {
		if _, copied := copies[e.Hash]; copied || e.Kind != tree.File {
			continue
		}
		_, has, err := stored.HasBlob(ctx, e.Hash)
		if err != nil {
			return err
		}
		if !has {
			return ErrUnstored
		}
	}
	return use(withCopies{stored, copies})
}

type withCopies struct {
	tree.Objects
	copies Copies
}

func (o withCopies) OpenBlob(ctx context.Context, hash tree.Hash) (io.ReadCloser, error) {
	if content, ok := o.copies[hash]; ok {
		return io.NopCloser(bytes.NewReader(content)), nil
	}
	return o.Objects.OpenBlob(ctx, hash)
}
