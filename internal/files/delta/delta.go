// Package delta finds the parts of a file that the other end of a slow link has already, in an earlier version.
//
// Content is cut into chunks at places that depend only on the bytes nearby, so a change or an insert leaves the other
// chunks as they were. Whoever puts a file together from such parts must hash the result.
package delta

import (
	"crypto/sha256"
	"encoding/binary"
	"io"
	"slices"

	chunkers "github.com/PlakarKorp/go-cdc-chunkers"
	_ "github.com/PlakarKorp/go-cdc-chunkers/chunkers/fastcdc" // It registers algorithm.
)

// MinSize is the size below which a file is better sent whole.
const MinSize = 64 << 10

// Both ends must cut alike, so these are part of the guest's protocol.
const (
	algorithm                       = "fastcdc-v1.0.0"
	minChunk, normalChunk, maxChunk = 4 << 10, 16 << 10, 64 << 10

	hashSize  = 16
	entrySize = hashSize + 4
)

// A Signature describes some content, the basis. For each chunk in order it has the start of its SHA-256, and its length.
type Signature []byte

// Append adds the chunks of all that r gives.
func (s Signature) Append(r io.Reader) (Signature, error) {
	err := split(r, func(hash [hashSize]byte, chunk []byte) error {
		s = binary.BigEndian.AppendUint32(append(s, hash[:]...), uint32(len(chunk)))
		return nil
	})
	return s, err
}

// A Span is a part of a basis.
type Span struct{ Offset, Size int64 }

// An Index finds chunks in a basis.
type Index map[[hashSize]byte]Span

// Index ignores an incomplete entry at the end.
func (s Signature) Index() Index {
	index, offset := make(Index, len(s)/entrySize), int64(0)
	for entry := range slices.Chunk(s[:len(s)-len(s)%entrySize], entrySize) {
		size := int64(binary.BigEndian.Uint32(entry[hashSize:]))
		index[[hashSize]byte(entry)] = Span{offset, size}
		offset += size
	}
	return index
}

// Compare goes through all that r gives, in order. It calls known for each run that the basis has, and fresh for each
// other chunk, which is valid only during that call.
func (x Index) Compare(r io.Reader, known func(Span) error, fresh func([]byte) error) error {
	var run Span
	endRun := func() error {
		ended := run
		run = Span{}
		if ended.Size == 0 {
			return nil
		}
		return known(ended)
	}
	err := split(r, func(hash [hashSize]byte, chunk []byte) error {
		span, found := x[hash]
		if found && run.Size > 0 && span.Offset == run.Offset+run.Size {
			run.Size += span.Size
			return nil
		}
		if err := endRun(); err != nil {
			return err
		}
		if !found {
			return fresh(chunk)
		}
		run = span
		return nil
	})
	if err != nil {
		return err
	}
	return endRun()
}

func split(r io.Reader, visit func(hash [hashSize]byte, chunk []byte) error) error {
	chunker, err := chunkers.NewChunker(algorithm, r, &chunkers.ChunkerOpts{MinSize: minChunk, NormalSize: normalChunk, MaxSize: maxChunk})
	if err != nil {
		return err
	}
	return chunker.Split(func(_, _ uint, chunk []byte) error {
		if len(chunk) == 0 {
			return nil
		}
		sum := sha256.Sum256(chunk)
		return visit([hashSize]byte(sum[:]), chunk)
	})
}
