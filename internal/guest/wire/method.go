package wire

import (
	"context"
	"errors"
	"io"
	"sync"
)

// A Method is a call with one request and one response. Declare it as a constant:
//
//	const Stat Method[PathRequest, FileInfo] = "stat"
type Method[Req, Res any] string

// A StreamMethod is a call whose request is followed by a [Stream].
type StreamMethod[Req any] string

// None is the request or response of a method that needs none.
type None struct{}

// cancelCall travels on a stream of its own, since the call's may be full of unread bytes.
const cancelCall StreamMethod[uint32] = "cancel"

// Call runs the method in the guest. When ctx ends, it returns at once and the handler is cancelled.
func (m Method[Req, Res]) Call(ctx context.Context, s *Session, request Req) (Res, error) {
	var response Res
	stream, err := StreamMethod[Req](m).Open(ctx, s, request)
	if err != nil {
		return response, err
	}
	defer stream.Close()
	if err := stream.recvOne(&response); err != nil {
		return *new(Res), err
	}
	return response, stream.Wait()
}

// recvOne receives a message that must come.
func (s *Stream) recvOne(message any) error {
	err := s.Recv(message)
	if errors.Is(err, io.EOF) {
		return violation("a call ended without a result")
	}
	return err
}

// Open starts the method in the guest, without waiting for it. The caller must close the stream.
// It is also closed when ctx ends, and its calls then give the context's cause.
func (m StreamMethod[Req]) Open(ctx context.Context, s *Session, request Req) (*Stream, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	frames, err := m.frames(request)
	if err != nil {
		return nil, err
	}
	stream, _, err := s.open(ctx, frames, isBulk(string(m)))
	return stream, err
}

// open starts a call with its first frames. Detach is that of [Stream.bind].
func (s *Session) open(ctx context.Context, frames []byte, bulk bool) (_ *Stream, detach func() bool, _ error) {
	if bulk && s.bulk != nil {
		s = s.bulk
	}
	raw, err := s.openStream(maxCalls)
	if err != nil {
		return nil, nil, err
	}
	stream := &Stream{raw: raw, link: s.link, sendLimit: MaxRequest, recvLimit: MaxResponse}
	stream.closeOnce = sync.OnceFunc(func() {
		_ = raw.Close()
		if !stream.ended.Load() && !stream.idle.Load() {
			s.cancel(raw.StreamID())
		}
	})
	detach = stream.bind(ctx)
	if err := stream.write(frames); err != nil {
		_ = stream.Close()
		return nil, nil, err
	}
	return stream, detach, nil
}

// bind has the host's stream closed when ctx ends. Detach takes that back, and reports whether it came in time.
func (s *Stream) bind(ctx context.Context) (detach func() bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.detach = context.AfterFunc(ctx, func() {
		s.abort(context.Cause(ctx))
		s.closeOnce()
	})
	return s.detach
}

func (m StreamMethod[Req]) frames(request Req) ([]byte, error) {
	return appendMessage(appendFrame(nil, frameMethod, []byte(m)), request, MaxRequest)
}

// cancel does not block, as a new stream's window has room for its request. It fails only with the connection.
func (s *Session) cancel(id uint32) {
	frames, _ := cancelCall.frames(id)
	if raw, err := s.openStream(2 * maxCalls); err == nil {
		_, _ = raw.Write(frames)
		_ = raw.Close()
	}
}

// Handle serves the method. The handler's context ends when the caller gives up or its connection is lost.
func (m Method[Req, Res]) Handle(mux *Mux, handler func(context.Context, Req) (Res, error)) {
	mux.add(string(m), func(ctx context.Context, stream *Stream) ([]byte, error) {
		var request Req
		if err := stream.recvOne(&request); err != nil {
			return nil, err
		}
		response, err := handler(ctx, request)
		if err != nil {
			return nil, err
		}
		return appendMessage(nil, response, MaxResponse)
	})
}

// Handle serves the method. The handler's context ends, and sending fails, when the caller closes the
// stream or its connection is lost.
func (m StreamMethod[Req]) Handle(mux *Mux, handler func(context.Context, Req, *Stream) error) {
	mux.add(string(m), func(ctx context.Context, stream *Stream) ([]byte, error) {
		var request Req
		if err := stream.recvOne(&request); err != nil {
			return nil, err
		}
		return nil, handler(ctx, request, stream)
	})
}
