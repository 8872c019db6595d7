package pack

import (
	"encoding/binary"
	"io"
	"slices"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// An object of at least FrameSize may be stored as a list of its chunks, which are objects of one frame each. The payload
// of a list's frame is the object's hash, its size, a byte that is 1 if another frame follows, and the chunks' hashes.
const (
	hashSize       = len(tree.Hash{})
	listHeaderSize = hashSize + 8 + 1
	chunksPerFrame = (FrameSize - listHeaderSize) / hashSize
)

func listHeader(hash tree.Hash, size int64) []byte {
	return binary.LittleEndian.AppendUint64(hash[:], uint64(size))
}

// EncodeList writes the object that has this hash and size to w, as a list of its chunks.
func (c *Codec) EncodeList(w io.Writer, hash tree.Hash, size int64, chunks []tree.Hash) error {
	buffer := c.Borrow()
	defer c.Return(buffer)
	left := len(chunks)
	for part := range slices.Chunk(chunks, chunksPerFrame) {
		left -= len(part)
		frame := buffer[:headerSize]
		frame = append(frame, listHeader(hash, size)...)
		frame = append(frame, byte(min(left, 1)))
		for i := range part {
			frame = append(frame, part[i][:]...)
		}
		if err := writeFrame(w, frame, encodingList); err != nil {
			return err
		}
	}
	return nil
}

// Chunks must be the first call on a reader of a blob. It returns nil for an object that holds its content itself. For a
// list it returns the chunks, and the caller must then call [Reader.ReadChunksFrom] before it reads.
func (r *Reader) Chunks() (chunks []tree.Hash, _ error) {
	if r.left < FrameSize {
		return nil, nil
	}
	for more := true; more; {
		encoding, payload, err := r.readFrame()
		if err != nil {
			return nil, err
		}
		if encoding != encodingList && chunks == nil {
			r.ready, r.err = r.accept(encoding, payload)
			return nil, nil
		}
		if encoding != encodingList || len(payload) <= listHeaderSize || (len(payload)-listHeaderSize)%hashSize != 0 ||
			!slices.Equal(payload[:listHeaderSize-1], listHeader(r.want, r.left)) {
			return nil, errs.Corrupt.Errorf("its list of chunks is not its own")
		}
		more = payload[listHeaderSize-1] != 0
		for hash := range slices.Chunk(payload[listHeaderSize:], hashSize) {
			chunks = append(chunks, tree.Hash(hash))
		}
	}
	return chunks, nil
}

// ReadChunksFrom closes the list's source, and goes on with one that gives the frames of its chunks, in order. Their
// content is checked against the hash of the whole.
func (r *Reader) ReadChunksFrom(frames io.ReadCloser) {
	_ = r.source.Close() // The list has been read.
	r.source, r.chunked = frames, true
}
