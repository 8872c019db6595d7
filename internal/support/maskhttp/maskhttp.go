// Package maskhttp hides secrets in the answers that a reverse proxy passes on: in headers, and in bodies as they
// stream. An answer in which it could not see them is refused. Use all three of its functions, with a transport
// that asks for gzip by itself and undoes it, as [http.Transport] does.
package maskhttp

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/mask"
)

// Request removes the headers that could bring a secret back in a form that masking misses.
func Request(header http.Header) {
	for _, name := range []string{"Accept-Encoding", "Range", "Request-Range", "If-Range", "Upgrade", "Connection", "Te"} {
		header.Del(name)
	}
}

// Response masks an answer, and drops its cookies and trailers.
func Response(response *http.Response, masker *mask.Masker) error {
	head := response.Request.Method == http.MethodHead
	encoded := slices.ContainsFunc(response.Header.Values("Content-Encoding"), func(encoding string) bool {
		return encoding != "" && !strings.EqualFold(encoding, "identity")
	})
	if encoded && response.ContentLength != 0 && !head {
		return errors.New("it used an encoding that was not asked for, in which secrets cannot be masked")
	}
	// A session that the server opens for the credential is as good as the credential.
	response.Header.Del("Set-Cookie")
	for _, values := range response.Header {
		for i := range values {
			values[i] = masker.Mask(values[i])
		}
	}
	if !head { // masking changes the length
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

// Writer returns w without informational answers, whose headers would pass unmasked.
func Writer(w http.ResponseWriter) http.ResponseWriter { return finalOnly{w} }

type finalOnly struct{ http.ResponseWriter }

func (w finalOnly) WriteHeader(status int) {
	if status >= http.StatusOK {
		w.ResponseWriter.WriteHeader(status)
	}
}

func (w finalOnly) Unwrap() http.ResponseWriter { return w.ResponseWriter }
