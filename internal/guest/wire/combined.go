package wire

import (
	"context"
	"errors"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

// combined runs another method together with its [Steps]. That method's request follows this one's. The guest first
// answers whether it runs the method, and that method's frames follow. If a scan was asked for, the guest then says
// whether it scans, and the frames of [FolderScan] follow.
const combined StreamMethod[combinedRequest] = "combined"

type combinedRequest struct {
	Method string
	Steps  Steps
}

// A scanStart says whether the guest scans.
type scanStart struct{ Scans, Stirred bool }

// Nothing is for [Steps] that have no method to go with.
const Nothing Method[None, None] = "nothing"

// Steps are what the guest does around a method, so that neither costs a round trip of its own.
type Steps struct {
	// Env, if set, keeps the method from running unless the .env files are as the host knows them.
	Env *KnownEnv `cbor:",omitempty"`
	// Scan, if set, follows a method that has succeeded.
	Scan *ScanRequest `cbor:",omitempty"`
	// EnvAfter, if set, keeps the scan from running unless the method has left the .env files as the host knows them.
	EnvAfter *KnownEnv `cbor:",omitempty"`
}

// KnownEnv is what the host expects [EnvFiles] to answer.
type KnownEnv struct {
	Query envfile.Query
	Sum   tree.Hash // see [envfile.Sum]
}

// ErrNotRun is wrapped by the error of a call with [Steps] whose method has not run, and so may be called again. Either
// the .env files differ, or the guest had ended before the call. The error then wraps [ErrLost] too.
var ErrNotRun = errors.New("nothing was run")

// isHarmless reports whether a method leaves no trace, so that a lost call of it counts as not run.
func isHarmless(method string) bool {
	switch method {
	case string(Nothing), string(Read), string(Search), string(ProcessList), string(ProcessOutput):
		return true
	}
	return false
}

type lostBeforeStart struct{ error }

func (e lostBeforeStart) Unwrap() []error { return []error{e.error, ErrNotRun} }

// open starts a method, and returns once the guest has said that it runs it. Detach is that of [Stream.bind].
func (steps Steps) open(ctx context.Context, s *Session, method string, request any) (_ *Stream, detach func() bool, _ error) {
	if ctx.Err() != nil {
		return nil, nil, context.Cause(ctx)
	}
	frames, err := combined.frames(combinedRequest{method, steps})
	if err == nil {
		frames, err = appendMessage(frames, request, MaxRequest)
	}
	if err != nil {
		return nil, nil, err
	}
	endedBefore := poll.Closed(s.Done())
	var runs bool
	stream, detach, err := s.open(ctx, frames, steps.Scan != nil)
	if err == nil {
		if err = stream.recvOne(&runs); err == nil && runs {
			return stream, detach, nil
		}
		_ = stream.Close()
	}
	switch {
	case err == nil:
		err = errs.Conflict.Errorf("the .env files have changed, so %w; try again", ErrNotRun)
	case !errors.Is(err, ErrLost):
	case endedBefore || s.heardAll() || isHarmless(method):
		err = lostBeforeStart{err}
	default:
		err = errs.Unavailable.Errorf("the call may have run, so check before you repeat it: %w", err)
	}
	return nil, nil, err
}

// CallWith is [Method.Call] with steps. If the guest goes on to scan, it also returns that scan, which outlives ctx.
func (m Method[Req, Res]) CallWith(ctx context.Context, s *Session, steps Steps, request Req) (response Res, next *NextScan, _ error) {
	stream, detach, err := steps.open(ctx, s, string(m), request)
	if err != nil {
		return response, nil, err
	}
	var start scanStart
	if err = stream.recvOne(&response); err == nil && steps.Scan != nil {
		err = stream.recvOne(&start)
	}
	if start.Scans && detach() {
		return response, &NextScan{start.Stirred, stream, s.Remote()}, nil
	}
	defer stream.Close()
	if err == nil && !start.Scans {
		err = stream.Wait()
	}
	if err != nil {
		return *new(Res), nil, err
	}
	return response, nil, nil
}

// StartWith is [Start] with [Steps.Env].
func StartWith(ctx context.Context, s *Session, env *KnownEnv, request ExecRequest) (*Command, error) {
	stream, _, err := Steps{Env: env}.open(ctx, s, string(Attach), request)
	if err != nil {
		return nil, err
	}
	return newCommand(s, stream)
}

// A NextScan is a scan that the guest has begun after a method. Call Await or Close.
type NextScan struct {
	Stirred bool // it will probably find a change

	stream *Stream
	remote bool
}

// Await is [Scan].
func (n *NextScan) Await(ctx context.Context) (*Scanned, error) {
	n.stream.bind(ctx)
	return receiveScan(n.stream, n.remote)
}

// Close gives the scan up. It can be repeated.
func (n *NextScan) Close() { _ = n.stream.Close() }

// HandleSteps serves the calls with [Steps]. EnvSum is the [envfile.Sum] of what [EnvFiles] would answer, and stirred
// gives [NextScan.Stirred].
func HandleSteps(mux *Mux, envSum func(envfile.Query) tree.Hash, stirred func() bool, scan func(context.Context, ScanRequest, *Stream) error) {
	holds := func(known *KnownEnv) bool { return known == nil || envSum(known.Query) == known.Sum }
	Nothing.Handle(mux, func(context.Context, None) (None, error) { return None{}, nil })
	mux.add(string(combined), func(ctx context.Context, stream *Stream) ([]byte, error) {
		var request combinedRequest
		if err := stream.recvOne(&request); err != nil {
			return nil, err
		}
		method, err := mux.find(request.Method)
		if err != nil {
			return nil, err
		}
		runs := holds(request.Steps.Env)
		if err := stream.Send(runs); err != nil || !runs {
			return nil, err
		}
		if !stream.flush(ctx) { // A host that lacks the answer may take it that the method has not run.
			return nil, ErrLost
		}
		frames, err := method(ctx, stream)
		if err != nil || request.Steps.Scan == nil {
			return frames, err
		}
		scans := holds(request.Steps.EnvAfter)
		if frames, err = appendMessage(frames, scanStart{scans, stirred()}, MaxResponse); err != nil || !scans {
			return frames, err
		}
		if err := stream.write(frames); err != nil {
			return nil, err
		}
		return nil, scan(ctx, *request.Steps.Scan, stream)
	})
}
