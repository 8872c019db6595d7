// Package route forwards a sandbox's request to one fixed URL, with secret headers that the sandbox
// never sees.
//
// A request cannot change the host or leave the URL's path. Both directions stream. A redirect is
// passed on, not followed. The secrets are masked in the answer's headers and body.
package route

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

const (
	// MaxBody is the most bytes in one request. A model's, with its images, can be past the limit for MCP.
	MaxBody = 64 << 20
	// maxDecodings is how many layers of percent-encoding are looked through.
	maxDecodings = 4
)

// ErrNoSecret marks a route that cannot work until the user acts.
var ErrNoSecret = errors.New("the route lacks a secret")

// A Request is one that may be forwarded.
type Request struct {
	incoming *http.Request
	target   *url.URL
	headers  map[string]string
}

// Prepare checks a request. path is what follows the route's name: empty or from a slash on, still escaped.
func Prepare(settings config.Route, r *http.Request, path string) (*Request, error) {
	switch {
	case slices.Contains([]string{http.MethodTrace, http.MethodConnect, "TRACK"}, strings.ToUpper(r.Method)):
		return nil, errs.InvalidArgument.Errorf("a route does not take the method %s", r.Method)
	case r.ContentLength > MaxBody:
		return nil, tooLarge()
	case climbs(path):
		return nil, errs.InvalidArgument.Errorf("the path leaves its route; write it without \"..\"")
	}
	target, err := url.Parse(settings.URL)
	if err == nil && path != "" {
		target.RawPath = strings.TrimSuffix(target.EscapedPath(), "/") + path
		target.Path, err = url.PathUnescape(target.RawPath)
	}
	if err != nil {
		return nil, errs.InvalidArgument.Errorf("the path is not that of a URL")
	}
	target.RawQuery = query(target, r.URL)
	headers, err := config.ResolveAll(settings.Headers)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoSecret, err)
	}
	return &Request{incoming: r, target: target, headers: headers}, nil
}

func tooLarge() error {
	return errs.LimitExceeded.Errorf("the request is over a route's limit of %s; send less", text.Size(MaxBody))
}

// climbs reads a path as the most lenient server would: decoded again and again, with a backslash for a
// slash, and with what follows a semicolon ignored.
func climbs(path string) bool {
	decode := strings.NewReplacer("%25", "%", "%2e", ".", "%2f", "/", "%5c", "/", `\`, "/", "%3b", ";", "%00", ";", "%20", " ", "%09", " ")
	for range maxDecodings {
		path = decode.Replace(strings.ToLower(path))
	}
	return decode.Replace(path) != path || slices.ContainsFunc(strings.Split(path, "/"), func(segment string) bool {
		segment, _, _ = strings.Cut(segment, ";")
		return strings.HasPrefix(segment, "..") && strings.Trim(segment, ". ") == ""
	})
}

// query keeps the route's own parameters, which the caller cannot replace.
func query(fixed, given *url.URL) string {
	if fixed.RawQuery == "" {
		return given.RawQuery
	}
	more := given.Query()
	for name := range fixed.Query() {
		more.Del(name)
	}
	return strings.TrimSuffix(fixed.RawQuery+"&"+more.Encode(), "&")
}

// Forward sends the request and streams the answer. If it fails it has written nothing.
func (r *Request) Forward(w http.ResponseWriter, over http.RoundTripper, masker *mask.Masker) (failure error) {
	// An answer may start before the request has ended. Where this fails, that is so already.
	_ = http.NewResponseController(w).EnableFullDuplex()
	r.incoming.Body = http.MaxBytesReader(w, r.incoming.Body, MaxBody)
	proxy := httputil.ReverseProxy{
		Transport: over, FlushInterval: -1, Rewrite: r.rewrite, ErrorLog: log.New(io.Discard, "", 0),
		ModifyResponse: func(response *http.Response) error { return r.mask(response, masker) },
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			failure = errs.Unavailable.Errorf("the route's server did not answer: %s", masker.Mask(err.Error()))
			if _, over := errors.AsType[*http.MaxBytesError](err); over {
				failure = tooLarge()
			}
		},
	}
	proxy.ServeHTTP(finalOnly{w}, r.incoming)
	return failure
}

func (r *Request) rewrite(p *httputil.ProxyRequest) {
	p.Out.URL, p.Out.Host = r.target, ""
	header := p.Out.Header
	// Each of these could bring a secret back in a form that masking misses. The transport asks for
	// gzip by itself, and undoes it.
	for _, name := range []string{"Accept-Encoding", "Range", "If-Range", "Upgrade", "Connection", "Te"} {
		header.Del(name)
	}
	for name, values := range header {
		madeUp := (len(r.headers) > 0 || r.target.User != nil) && slices.Contains([]string{"Authorization", "X-Api-Key", "Api-Key", "X-Goog-Api-Key"}, name)
		if madeUp || strings.Contains(strings.Join(values, " "), auth.BridgePrefix) {
			delete(header, name)
		}
	}
	if user := r.target.User; user != nil {
		password, _ := user.Password()
		p.Out.SetBasicAuth(user.Username(), password)
	}
	for name, value := range r.headers {
		header.Set(name, value)
	}
}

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
