package durable

import (
	"bytes"
	"encoding/binary"
	"io"
	"runtime"
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"

	"sandbox-mcp/internal/support/errs"
)

const (
	// A header has a frame's kind, lane and encoding (a byte each), the payload's length (four bytes), and number and
	// received (eight bytes each). Numbers are big-endian.
	headerSize = 23
	// maxBlock bounds a payload, also once it is decompressed.
	maxBlock = 1 << 20
	// minCompressed is the size below which compression would not save a packet.
	minCompressed = 1 << 10
	maxCodecs     = 4
)

const (
	laneCalls = iota
	laneBulk
	laneCount
)

type kind byte

const (
	kindData    kind = iota + 1
	kindReport       // only its header counts; it is also the heartbeat
	kindGoodbye      // the sender leaves for good
	kindUnknown      // the guest does not have the link that the host asked for
)

var errBroken = errs.Unavailable.Errorf("the other end of the link broke the protocol")

// A frame is compressed on its own, so a link needs no memory for compression between frames.
type frame struct {
	kind       kind
	lane       byte
	compressed bool
	number     uint64 // among the sender's frames of data, from 0
	received   uint64 // how many frames of data the sender has got
	payload    []byte
}

// The options are constant and valid, so making these cannot fail.
var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(maxBlock), zstd.WithEncoderCRC(false),
			zstd.WithEncoderConcurrency(min(runtime.GOMAXPROCS(0), maxCodecs)))
		return e
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(maxBlock), zstd.WithDecoderConcurrency(min(runtime.GOMAXPROCS(0), maxCodecs)))
		return d
	})
)

var scratches = sync.Pool{New: func() any { return new([]byte) }}

// dataFrame does not keep block.
func dataFrame(lane byte, block []byte) frame {
	if len(block) >= minCompressed {
		scratch := scratches.Get().(*[]byte)
		defer scratches.Put(scratch)
		if *scratch = compressor().EncodeAll(block, (*scratch)[:0]); len(*scratch) < len(block) {
			return frame{kind: kindData, lane: lane, compressed: true, payload: bytes.Clone(*scratch)}
		}
	}
	return frame{kind: kindData, lane: lane, payload: bytes.Clone(block)}
}

func (f frame) append(to []byte) []byte {
	var encoding byte
	if f.compressed {
		encoding = 1
	}
	to = binary.BigEndian.AppendUint32(append(to, byte(f.kind), f.lane, encoding), uint32(len(f.payload)))
	to = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(to, f.number), f.received)
	return append(to, f.payload...)
}

// A frameReader gives frames with their payloads decompressed. Each is valid until the next.
type frameReader struct {
	from          io.Reader
	packed, plain []byte
}

func (r *frameReader) next() (f frame, err error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r.from, header[:]); err != nil {
		return f, err
	}
	f = frame{kind: kind(header[0]), lane: header[1], number: binary.BigEndian.Uint64(header[7:]), received: binary.BigEndian.Uint64(header[15:])}
	size := binary.BigEndian.Uint32(header[3:])
	if f.kind < kindData || f.kind > kindUnknown || f.lane >= laneCount || size > maxBlock {
		return f, errBroken
	}
	r.packed = slices.Grow(r.packed[:0], int(size))[:size]
	if _, err := io.ReadFull(r.from, r.packed); err != nil {
		return f, err
	}
	f.payload = r.packed
	if header[2] != 0 {
		if r.plain, err = decompressor().DecodeAll(r.packed, r.plain[:0]); err != nil {
			return f, errBroken
		}
		f.payload = r.plain
	}
	return f, nil
}
