package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"sync"

	"github.com/fxamacker/cbor/v2"

	"sandbox-mcp/internal/support/errs"
)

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
