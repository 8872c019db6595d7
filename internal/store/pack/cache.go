package pack

import (
	"bytes"
	"context"
	"io"

	lru "github.com/hashicorp/golang-lru/v2"
)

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
