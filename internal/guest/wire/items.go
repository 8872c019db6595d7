package wire

import (
	"bytes"
	"io"
	"sync"

	"sandbox-mcp/internal/files/delta"
	"sandbox-mcp/internal/files/folder"
)

const partSize = 256 << 10

// A part is a piece of an item: an op with its content, a file, or an encoded tree.
type part struct {
	Op *folder.Op `cbor:",omitempty"` // in an item's first part
	// Basis, in the first part of an op, is the file of the workspace that its copies are from.
	// The copies in a fetched file are from the basis of its [Fetch].
	Basis string `cbor:",omitempty"`

	Data partData    `cbor:",omitempty"`
	Hole bool        `cbor:",omitempty"` // stands for a full part of zeros
	Copy *delta.Span `cbor:",omitempty"` // stands for bytes that the receiver has
	More bool        `cbor:",omitempty"`
}

// partData is bytes that are decoded into the room that it has already.
type partData []byte

// UnmarshalBinary implements encoding.BinaryUnmarshaler.
func (d *partData) UnmarshalBinary(data []byte) error {
	*d = append((*d)[:0], data...)
	return nil
}

// zeros is never written to.
var zeros [partSize]byte

// An ItemWriter sends items on a stream.
type ItemWriter struct{ Stream *Stream }

// partBuffers spare the guest a garbage collection every few edits.
var partBuffers = sync.Pool{New: func() any { return new([partSize]byte) }}

// Send sends op with all of content, which may be nil. If content fails, the item has no end.
func (w *ItemWriter) Send(op folder.Op, content io.Reader) error {
	next := part{Op: &op}
	if content == nil {
		return w.Stream.Send(next)
	}
	buffer := partBuffers.Get().(*[partSize]byte)
	defer partBuffers.Put(buffer)
	for filled := 0; ; {
		n, err := content.Read(buffer[filled:])
		if err != nil && err != io.EOF {
			return err
		}
		filled += n
		if filled < partSize && err == nil {
			continue
		}
		next.Data, next.More = buffer[:filled], err == nil
		if bytes.Equal(next.Data, zeros[:]) {
			next.Data, next.Hole = nil, true
		}
		if err := w.Stream.Send(next); err != nil || !next.More {
			return err
		}
		next, filled = part{}, 0
	}
}

// SendDelta is Send for a receiver that has the chunks in known. Basis is that of an op, and otherwise empty.
func (w *ItemWriter) SendDelta(op folder.Op, content io.Reader, basis string, known delta.Index) error {
	start := part{Op: &op, Basis: basis}
	send := func(next part) error {
		next.Op, next.Basis, start = start.Op, start.Basis, part{}
		return w.Stream.Send(next)
	}
	err := known.Compare(content,
		func(span delta.Span) error { return send(part{Copy: &span, More: true}) },
		func(chunk []byte) error { return send(part{Data: chunk, More: true}) })
	if err != nil {
		return err
	}
	return send(part{})
}

// ReceiveOp adds the next item to an edit. After the last one it gives io.EOF.
func ReceiveOp(s *Stream, editor *folder.Editor) error {
	return receiveItem(s, nil, func(op folder.Op, r *itemReader) error {
		if r.Basis == "" {
			return editor.Add(op, r)
		}
		return editor.AddFrom(op, r.Basis, func(basis io.ReaderAt) io.Reader {
			r.basis = basis
			return r
		})
	})
}

// receiveItem gives the next item to use, and passes over what use leaves of its content. After the last item it gives
// io.EOF. Basis may be nil.
func receiveItem(s *Stream, basis io.ReaderAt, use func(op folder.Op, content *itemReader) error) error {
	r := itemReader{stream: s, basis: basis}
	if err := r.next(); err != nil {
		return err
	}
	if r.Op == nil {
		return violation("an item with no start")
	}
	if err := use(*r.Op, &r); err != nil {
		return err
	}
	if !r.More {
		return nil
	}
	_, err := io.Copy(io.Discard, io.LimitReader(&r, partSize))
	if err == nil && r.More {
		err = violation("an item is longer than it said")
	}
	return err
}

// An itemReader gives an item's content. A copy from beyond the end of the basis is io.ErrUnexpectedEOF.
type itemReader struct {
	stream *Stream
	basis  io.ReaderAt
	buffer partData
	part   // what is left of the present one
}

func (r *itemReader) next() error {
	r.part = part{Data: r.buffer[:0]}
	err := r.stream.Recv(&r.part)
	r.buffer = r.Data
	if r.Hole {
		r.Data = zeros[:]
	}
	return err
}

func (r *itemReader) empty() bool { return len(r.Data) == 0 && (r.Copy == nil || r.Copy.Size <= 0) }

func (r *itemReader) Read(p []byte) (int, error) {
	if r.empty() && r.More {
		if err := r.next(); err != nil {
			return 0, cutShort(err)
		}
		if r.empty() && r.More {
			return 0, violation("an empty part")
		}
	}
	switch {
	case r.empty():
		return 0, io.EOF
	case len(r.Data) > 0:
		n := copy(p, r.Data)
		r.Data = r.Data[n:]
		return n, nil
	case r.basis == nil || r.Copy.Offset < 0:
		return 0, violation("a copy from nowhere")
	}
	p = p[:min(int64(len(p)), r.Copy.Size)]
	n, err := io.ReadFull(io.NewSectionReader(r.basis, r.Copy.Offset, int64(len(p))), p)
	r.Copy.Offset, r.Copy.Size = r.Copy.Offset+int64(n), r.Copy.Size-int64(n)
	if err == io.EOF { //nolint:errorlint // ReadFull does not wrap it.
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

// cutShort turns a clean end of the stream into an error, for a place where more must come.
func cutShort(err error) error {
	if err == io.EOF { //nolint:errorlint // Only an unwrapped EOF is a clean end.
		return violation("the items ended early")
	}
	return err
}
