package team

import (
	"bytes"
	"io"
	"net/http"
	"time"

	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/tools"
)

const (
	// bodyTimeout lets the largest request through at about 1 Mbit/s.
	bodyTimeout = 2 * time.Minute
	// maxDiscarded is how much of a refused body is read, as many clients listen only once they have sent it all.
	maxDiscarded = 4 * tools.MaxRequest
	// bodyCopies is how many times its size a body takes in memory, while it is decoded and passed on to a sandbox.
	bodyCopies = 8
	// smallBody is what is read before any memory is taken for a body.
	smallBody = budget.Small / bodyCopies
)

// readBody reads the body into memory. A large one first waits for its tenant's turn at the memory budget. The caller
// must call release, even after an error.
func readBody(x *exchange, r *http.Request) (_ []byte, release func(), err error) {
	release = func() {}
	if r.ContentLength == 0 {
		return nil, release, nil
	}
	control := http.NewResponseController(x)
	var body bytes.Buffer
	readUpTo := func(size int64) error {
		_ = control.SetReadDeadline(time.Now().Add(bodyTimeout))
		if _, err := body.ReadFrom(io.LimitReader(r.Body, size-int64(body.Len()))); err != nil {
			return &refusal{status: http.StatusRequestTimeout, err: errs.InvalidArgument.Errorf("the body did not arrive whole and in time; send it again")}
		}
		return nil
	}
	if err := readUpTo(min(smallBody, readable(r))); err != nil {
		return nil, release, err
	}
	if body.Len() == smallBody {
		if release, err = budget.Take(r.Context(), budget.Request, bodyCopies*readable(r)); err == nil {
			body.Grow(int(max(r.ContentLength, 0)))
			err = readUpTo(readable(r))
		}
	}
	if err == nil && max(r.ContentLength, int64(body.Len())) > tools.MaxRequest {
		if r.Header.Get("Expect") == "" && r.ContentLength <= maxDiscarded {
			_, _ = io.CopyN(io.Discard, r.Body, maxDiscarded)
		}
		return nil, release, &refusal{status: http.StatusRequestEntityTooLarge, err: errs.LimitExceeded.Errorf(
			"the request is over the limit of %s; send large content in several calls", text.Size(tools.MaxRequest))}
	}
	_ = control.SetReadDeadline(time.Time{})
	return body.Bytes(), release, err
}

// readable returns how much of a body to read: enough to meet its end, or to tell that it is too large.
func readable(r *http.Request) int64 {
	switch {
	case r.ContentLength > tools.MaxRequest:
		return 0
	case r.ContentLength < 0:
		return tools.MaxRequest + 1
	}
	return r.ContentLength + 1
}
