package wire

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fxamacker/cbor/v2"
	"github.com/hashicorp/yamux"

	"sandbox-mcp/internal/support/errs"
)

// A Stream carries messages and raw bytes in both directions, after a request. The two ends must agree
// on their order. One goroutine may receive while others send.
//
// On the host, receiving gives the handler's error once everything that it sent has been read.
type Stream struct {
	raw                  *yamux.Stream
	link                 *guardedLink // nil in a handler
	sendLimit, recvLimit int
	closeOnce            func()                     // nil in a handler
	flush                func(context.Context) bool // in a handler: see [link.flush]
	helpers              sync.WaitGroup

	mu      sync.Mutex
	aborted error       // why calls fail from now on
	detach  func() bool // see [Stream.bind]

	sendMu  sync.Mutex
	sendErr error

	header     [frameHeaderSize]byte
	headerRead int // a deadline may strike within a header
	kind       frameKind
	left       int // unread bytes of the current frame
	sawEOF     bool
	ended      atomic.Bool
	idle       atomic.Bool // the handler is waiting for a message, so closing need not cancel it
	result     error
}

// messageBuffers hold encoded messages. A large file is hundreds of them, and with a new buffer for each, collecting the
// garbage would cost more than sending it.
var messageBuffers = sync.Pool{New: func() any { return new([]byte) }}

const maxPooledMessage = 1 << 20

func releaseBuffer(buffer *[]byte) {
	if cap(*buffer) <= maxPooledMessage {
		messageBuffers.Put(buffer)
	}
}

// Send sends one message.
func (s *Stream) Send(message any) (err error) {
	buffer := messageBuffers.Get().(*[]byte)
	if *buffer, err = appendMessage((*buffer)[:0], message, s.sendLimit); err != nil {
		return err
	}
	if err := s.write(*buffer); err != nil {
		return err // The session may still hold the buffer.
	}
	releaseBuffer(buffer)
	return nil
}

// Write sends raw bytes.
func (s *Stream) Write(p []byte) (int, error) {
	var frame []byte
	for sent := 0; sent < len(p); sent += maxDataFrame {
		frame = appendFrame(frame[:0], frameData, p[sent:min(len(p), sent+maxDataFrame)])
		if err := s.write(frame); err != nil {
			return sent, err
		}
	}
	return len(p), nil
}

// CloseWrite makes the other end receive io.EOF. This end can go on receiving.
func (s *Stream) CloseWrite() error { return s.write(appendFrame(nil, frameEOF, nil)) }

func (s *Stream) write(frames []byte) error {
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	if s.sendErr != nil {
		return s.sendErr
	}
	n, err := s.raw.Write(frames)
	if err == nil {
		return nil
	}
	err = s.explain(err)
	if n > 0 {
		s.sendErr = err // Nothing can follow half a frame.
	}
	return err
}

// Recv decodes the next message into a pointer. It gives io.EOF after the last one.
func (s *Stream) Recv(message any) error {
	if err := s.expect(frameMessage); err != nil {
		return err
	}
	buffer := messageBuffers.Get().(*[]byte)
	defer releaseBuffer(buffer) // The decoder copies what it keeps.
	var err error
	if *buffer, err = s.payload(*buffer); err != nil {
		return err
	}
	if err := decoder().Unmarshal(*buffer, message); err != nil {
		return violation("%.200s", err.Error())
	}
	return nil
}

// Read receives raw bytes. It gives io.EOF only if the other end finished in good order.
func (s *Stream) Read(p []byte) (int, error) {
	for s.left == 0 || s.kind != frameData {
		if err := s.expect(frameData); err != nil {
			return 0, err
		}
	}
	n, err := s.raw.Read(p[:min(len(p), s.left)])
	s.left -= n
	if err != nil {
		return n, s.explain(err)
	}
	return n, nil
}

// Wait is for the host. It waits for the handler to return, and gives its error. All that the handler
// sent must have been read.
func (s *Stream) Wait() error {
	for !s.ended.Load() {
		if err := s.advance(); err != nil {
			return err
		}
		if s.kind == frameData || s.kind == frameMessage {
			return violation("more was sent than expected")
		}
	}
	return s.result
}

// Close releases the host's stream, and cancels the handler if it is still at work. The handler
// can still read what was sent. In a handler Close does nothing: returning ends the stream.
func (s *Stream) Close() error {
	if s.closeOnce != nil {
		s.abort(net.ErrClosed)
		s.mu.Lock()
		s.detach()
		s.mu.Unlock()
		s.closeOnce()
	}
	return nil
}

// Go starts a handler's goroutine that may still be receiving when the handler returns.
// It must end once receiving fails.
func (s *Stream) Go(receive func()) { s.helpers.Go(receive) }

func (s *Stream) recvFrame(kind frameKind) ([]byte, error) {
	if err := s.expect(kind); err != nil {
		return nil, err
	}
	return s.payload(nil)
}

func (s *Stream) expect(kind frameKind) error {
	if !s.sawEOF && !s.ended.Load() {
		if err := s.advance(); err != nil {
			return err
		}
	}
	switch {
	case s.result != nil:
		return s.result
	case s.sawEOF || s.ended.Load():
		return io.EOF
	case s.kind != kind:
		return violation("a frame of kind %d in place of %d", s.kind, kind)
	}
	return nil
}

// advance reads the next frame's header, and all of a frame that ends the stream.
func (s *Stream) advance() error {
	if s.left > 0 {
		return violation("more was sent than expected")
	}
	n, err := io.ReadFull(s.raw, s.header[s.headerRead:])
	s.headerRead += n
	if err != nil {
		return s.explain(err)
	}
	// A cancelled caller takes no more frames: the guest may never pause, or this one may answer the cancel.
	if err := s.abortCause(); err != nil && s.closeOnce != nil {
		return err
	}
	size := binary.BigEndian.Uint32(s.header[1:])
	s.headerRead, s.kind, s.left = 0, frameKind(s.header[0]), int(size)
	switch {
	case size > uint32(s.recvLimit):
		return violation("a message of %d bytes", size)
	case s.kind < frameMethod || s.kind > frameEnd:
		return violation("a frame of kind %d", s.kind)
	case s.kind == frameEOF:
		s.sawEOF = true
	case s.kind == frameEnd:
		payload, err := s.payload(nil)
		if err != nil {
			return err
		}
		s.result = decodeEnd(payload)
		s.ended.Store(true)
	}
	return nil
}

// payload reads the rest of the frame, into buffer if that has the room.
func (s *Stream) payload(buffer []byte) ([]byte, error) {
	payload := slices.Grow(buffer[:0], s.left)[:s.left]
	if _, err := io.ReadFull(s.raw, payload); err != nil {
		return nil, s.explain(err)
	}
	s.left = 0
	return payload, nil
}

// abort interrupts sending, and on the host receiving too.
func (s *Stream) abort(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.aborted != nil {
		return
	}
	s.aborted = cause
	_ = s.raw.SetWriteDeadline(time.Now())
	if s.closeOnce != nil {
		_ = s.raw.SetReadDeadline(time.Now())
	}
}

func (s *Stream) abortCause() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.aborted
}

func (s *Stream) explain(err error) error {
	switch cause := s.abortCause(); {
	case cause != nil:
		return cause
	case errors.Is(err, yamux.ErrTimeout):
		return os.ErrDeadlineExceeded
	case s.raw.Session().IsClosed():
		return s.link.lost()
	case s.closeOnce == nil:
		return context.Canceled
	}
	return violation("a call ended without a result")
}

// Limits of one message. Send more as several messages, or as raw bytes.
const (
	MaxRequest  = 40 << 20 // from the host
	MaxResponse = 8 << 20  // from the guest
	MaxElements = 1 << 17  // in one list or map
)

const (
	frameHeaderSize = 5 // kind, then length
	maxDataFrame    = 128 << 10
	maxErrorText    = 8 << 10
)

type frameKind byte

const (
	frameMethod  frameKind = iota + 1 // a method's name
	frameMessage                      // CBOR
	frameData                         // raw bytes
	frameEOF                          // the sender has no more messages or bytes
	frameEnd                          // the handler returned: empty, or an error's class, a space and its text
)

// The options are constant and valid, so making the modes cannot fail.
var (
	encoder = sync.OnceValue(func() cbor.UserBufferEncMode {
		mode, _ := cbor.EncOptions{Time: cbor.TimeRFC3339NanoUTC}.UserBufferEncMode()
		return mode
	})
	decoder = sync.OnceValue(func() cbor.DecMode {
		mode, _ := cbor.DecOptions{
			UTF8:             cbor.UTF8DecodeInvalid,
			MaxArrayElements: MaxElements,
			MaxMapPairs:      MaxElements,
		}.DecMode()
		return mode
	})
)

func appendFrame(to []byte, kind frameKind, payload []byte) []byte {
	to = append(slices.Grow(to, frameHeaderSize+len(payload)), byte(kind))
	to = binary.BigEndian.AppendUint32(to, uint32(len(payload)))
	return append(to, payload...)
}

func appendMessage(to []byte, message any, limit int) ([]byte, error) {
	buffer := bytes.NewBuffer(appendFrame(to, frameMessage, nil))
	start := buffer.Len()
	if err := encoder().MarshalToBuffer(message, buffer); err != nil {
		return nil, err
	}
	size := buffer.Len() - start
	if size > limit {
		return nil, errs.LimitExceeded.Errorf("a message of %d bytes is over the limit of %d MiB; ask for less at once", size, limit>>20)
	}
	binary.BigEndian.PutUint32(buffer.Bytes()[start-4:], uint32(size))
	return buffer.Bytes(), nil
}

func encodeEnd(err error) []byte {
	if err == nil {
		return nil
	}
	text := err.Error()
	return []byte(string(errs.ClassOf(err)) + " " + text[:min(len(text), maxErrorText)])
}

func decodeEnd(payload []byte) error {
	if len(payload) == 0 {
		return nil
	}
	name, text, _ := strings.Cut(string(payload), " ")
	text = strings.ToValidUTF8(text[:min(len(text), maxErrorText)], "?")
	switch class := errs.Class(name); class {
	case errs.NotFound:
		return class.Errorf("%w", &remoteError{text, fs.ErrNotExist})
	case errs.InvalidArgument, errs.Denied, errs.Conflict, errs.LimitExceeded, errs.Unavailable, errs.Corrupt:
		return class.Errorf("%s", text)
	default: // A guest cannot ask for an approval.
		return errs.Internal.Errorf("%s", text)
	}
}

// A remoteError matches an error of the standard library, without its text.
type remoteError struct {
	text string
	like error
}

func (e *remoteError) Error() string        { return e.text }
func (e *remoteError) Is(target error) bool { return errors.Is(e.like, target) }

func violation(format string, args ...any) error {
	return errs.Unavailable.Errorf("the sandbox broke the protocol ("+format+"); stop it and try again", args...)
}
