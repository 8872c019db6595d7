// Package pack stores many objects in few files, and reads them back.
//
// An object is a run of frames, and a pack is a run of objects; the caller keeps the index. A [Reader]
// never yields a frame that fails its checksum, nor the last frame of an object that fails its hash.
package pack

import (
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

// Encode writes content to w as frames. An object can be written in several calls, if each but the
// last gives a multiple of [FrameSize].
func (c *Codec) Encode(w io.Writer, content []byte) error {
	buffer := c.Borrow()
	defer c.Return(buffer)
	for part := range slices.Chunk(content, FrameSize) {
		payload, encoding := minlz.TryEncode(buffer[headerSize:], part, minlz.LevelFastest), byte(encodingMinLZ)
		if payload == nil || len(payload) >= len(part) {
			payload, encoding = part, encodingPlain
		}
		frame := buffer[:headerSize+copy(buffer[headerSize:], payload)]
		binary.LittleEndian.PutUint32(frame[4:], uint32(len(frame)-headerSize))
		frame[8] = encoding
		binary.LittleEndian.PutUint32(frame, crc32.ChecksumIEEE(frame[4:]))
		if _, err := w.Write(frame); err != nil {
			return err
		}
	}
	return nil
}

// A Reader yields one object's content. Damage is errs.Corrupt, and other failures are the source's.
type Reader struct {
	codec          *Codec
	source         io.ReadCloser
	want           tree.Hash
	left           int64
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
func (r *Reader) next() (content []byte, err error) {
	if r.left > 0 {
		if content, err = r.decodeFrame(); err != nil {
			return nil, err
		}
		if int64(len(content)) != min(r.left, FrameSize) {
			return nil, errs.Corrupt.Errorf("it has the wrong size")
		}
		r.sum.Write(content)
		r.left -= int64(len(content))
		if r.left > 0 {
			return content, nil
		}
	}
	if r.left < 0 || tree.Hash(r.sum.Sum(nil)) != r.want {
		return nil, errs.Corrupt.Errorf("its content does not match its hash")
	}
	return content, io.EOF
}

func (r *Reader) decodeFrame() ([]byte, error) {
	if err := r.fill(r.frame[:headerSize]); err != nil {
		return nil, err
	}
	length := binary.LittleEndian.Uint32(r.frame[4:])
	if length > FrameSize {
		return nil, errs.Corrupt.Errorf("a frame has an impossible length")
	}
	frame := r.frame[:headerSize+length]
	payload := frame[headerSize:]
	if err := r.fill(payload); err != nil {
		return nil, err
	}
	if binary.LittleEndian.Uint32(frame) != crc32.ChecksumIEEE(frame[4:]) {
		return nil, errs.Corrupt.Errorf("a frame fails its checksum")
	}
	switch frame[8] {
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
