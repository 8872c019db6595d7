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
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/maskhttp"
	"sandbox-mcp/internal/support/text"
)

// MaxBody is the most bytes in one request. A model's, with its images, can be past the limit for MCP.
const MaxBody = 64 << 20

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
	case policy.PathClimbs(path):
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
	proxy.ServeHTTP(maskhttp.Writer(w), r.incoming)
	return failure
}

func (r *Request) rewrite(p *httputil.ProxyRequest) {
	p.Out.URL, p.Out.Host = r.target, ""
	header := p.Out.Header
	maskhttp.Request(header)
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
	return maskhttp.Response(response, masker)
}
