package route

import (
	"errors"
	"io"
	"net/http"
	"strings"

	"sandbox-mcp/internal/support/mask"
)

func (r *Request) mask(response *http.Response, masker *mask.Masker) error {
	if r.target.User != nil {
		masker = masker.With(strings.TrimPrefix(response.Request.Header.Get("Authorization"), "Basic "))
	}
	if masker == nil {
		return nil
	}
	if encoding := response.Header.Get("Content-Encoding"); encoding != "" && !strings.EqualFold(encoding, "identity") && response.ContentLength != 0 {
		return errors.New("it used an encoding that was not asked for, in which secrets cannot be masked")
	}
	// A session that the server opens for the credential is as good as the credential.
	response.Header.Del("Set-Cookie")
	for _, values := range response.Header {
		for i := range values {
			values[i] = masker.Mask(values[i])
		}
	}
	if r.incoming.Method != http.MethodHead { // masking changes the length
		response.Header.Del("Content-Length")
		response.ContentLength = -1
	}
	response.Body, response.Trailer = &maskedBody{ReadCloser: response.Body, response: response, masker: masker}, nil
	return nil
}

// A maskedBody holds back only an end that may be the start of a secret, so a stream is not delayed.
type maskedBody struct {
	io.ReadCloser
	response    *http.Response
	masker      *mask.Masker
	ready, held string
	err         error
}

func (b *maskedBody) Read(p []byte) (int, error) {
	for b.ready == "" && b.err == nil && len(p) > 0 {
		var n int
		n, b.err = b.ReadCloser.Read(p)
		b.ready, b.held = b.masker.Split(b.held + string(p[:n]))
		if errors.Is(b.err, io.EOF) {
			b.ready += b.masker.Mask(b.held)
			b.response.Trailer = nil // the end of the body fills it in
		}
	}
	n := copy(p, b.ready)
	b.ready = b.ready[n:]
	if b.ready != "" {
		return n, nil
	}
	return n, b.err
}

// finalOnly drops informational answers, whose headers would pass unmasked.
type finalOnly struct{ http.ResponseWriter }

func (w finalOnly) WriteHeader(status int) {
	if status >= http.StatusOK {
		w.ResponseWriter.WriteHeader(status)
	}
}

func (w finalOnly) Unwrap() http.ResponseWriter { return w.ResponseWriter }
