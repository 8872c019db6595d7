package docker

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net"
	"strings"
	"time"

	"github.com/docker/docker/api/types"
	"github.com/docker/docker/pkg/stdcopy"

	"sandbox-mcp/internal/support/errs"
)

const (
	stopRecordTimeout = 3 * time.Second
	greeting          = "sandbox-mcp " // how every version of the protocol starts
	readAhead         = 64 << 10
)

// A stream is a relay's standard input and output. The engine frames the output, to mix standard error in.
// When it ends by itself, Read's error says why.
type stream struct {
	net.Conn
	frames *bufio.Reader
	left   int64 // of the present frame
	stderr strings.Builder
	end    error

	explain func(context.Context) error
	ctx     context.Context //nolint:containedctx // Close must interrupt a Read that is asking the engine.
	cancel  context.CancelFunc
}

func newStream(attached types.HijackedResponse, explain func(context.Context) error) *stream {
	ctx, cancel := context.WithCancel(context.Background())
	return &stream{Conn: attached.Conn, frames: bufio.NewReaderSize(attached.Reader, readAhead), explain: explain, ctx: ctx, cancel: cancel}
}

func (s *stream) Close() error {
	s.cancel()
	return s.Conn.Close()
}

func (s *stream) Read(p []byte) (int, error) {
	for s.left == 0 && s.end == nil {
		s.fail(s.nextFrame())
	}
	if s.end != nil {
		return 0, s.end
	}
	n, err := s.frames.Read(p[:min(int64(len(p)), s.left)])
	s.left -= int64(n)
	s.fail(err)
	return n, s.end
}

// awaitGuest waits for the guest's greeting, and leaves it unread. If the engine cannot start the relay, its error
// message comes instead.
func (s *stream) awaitGuest(ctx context.Context) error {
	stop := context.AfterFunc(ctx, func() { _ = s.Close() })
	if _, err := s.Read(nil); err == nil {
		if first, _ := s.frames.Peek(int(min(s.left, maxErrorText))); !bytes.HasPrefix(first, []byte(greeting)) {
			s.stderr.Reset()
			s.stderr.Write(first)
			s.fail(io.EOF)
		}
	}
	if !stop() {
		return ctx.Err()
	}
	return s.end
}

// nextFrame reads a header, and the rest of a frame that is not standard output.
func (s *stream) nextFrame() error {
	var header [8]byte
	if _, err := io.ReadFull(s.frames, header[:]); err != nil {
		return err
	}
	size := int64(binary.BigEndian.Uint32(header[4:]))
	if stdcopy.StdType(header[0]) == stdcopy.Stdout {
		s.left = size
		return nil
	}
	kept := min(size, int64(maxErrorText-s.stderr.Len()))
	if _, err := io.CopyN(&s.stderr, s.frames, kept); err != nil {
		return err
	}
	_, err := io.CopyN(io.Discard, s.frames, size-kept)
	return err
}

// fail records the end of the stream, with the best cause that can be found.
func (s *stream) fail(err error) {
	s.end = err
	if err == nil || s.ctx.Err() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(s.ctx, 2*pingTimeout)
	defer cancel()
	if cause := s.explain(ctx); cause != nil {
		s.end = cause
	} else if words := strings.TrimSpace(s.stderr.String()); words != "" {
		s.end = errs.Unavailable.Errorf("its relay said %q", words)
	}
}
