package team

import (
	"context"
	"crypto/subtle"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/service/preview"
)

const (
	// keyName is the parameter that carries a preview's key, and starts the name of its cookie.
	keyName = preview.CookiePrefix + "-key"

	maxLabel = 63
)

// servePreview passes a request on to a sandbox's port. It gives the same answer for a preview that does not exist
// and for another user's.
func (s *Server) servePreview(x *exchange, r *http.Request, id string) error {
	refused := unauthorized("no preview is open to you here; open the whole URL that the preview tool gave, or call it again")
	if len(id) > maxLabel {
		return refused
	}
	p, creator, err := s.findPreview(r.Context(), id)
	if err != nil {
		return err
	} else if p == nil {
		return refused
	}
	key, query := cutKey(r.URL.RawQuery)
	cookie := s.cookie(id, key)
	switch {
	case p.acceptsKey(key):
		x.token = creator
		http.SetCookie(x, cookie)
		if isNavigation(r) {
			dropKeyFromAddressBar(x, r, query)
			return nil
		}
	case slices.ContainsFunc(r.CookiesNamed(cookie.Name), func(c *http.Cookie) bool { return p.acceptsKey(c.Value) }):
		x.token = creator
		if fromAnotherPage(r) {
			return forbidden("this preview refuses requests from the pages of other origins")
		}
	default:
		if _, err := s.authenticate(x, r); err != nil || x.token.Tenant() != p.Tenant {
			return refused
		}
	}
	return s.admit(x, r, client{tenant: p.Tenant, token: x.token.ID}, func(active *activeRequest, r *http.Request) error {
		return s.forward(x, withoutCredentials(r, query), active, p)
	})
}

func (s *Server) forward(x *exchange, r *http.Request, active *activeRequest, p *previewRecord) error {
	dial, err := s.service.Dialer(r.Context(), service.Caller{Tenant: p.Tenant, Sandbox: p.Sandbox, Remote: true})
	if err != nil {
		return err
	}
	handler, err := preview.Handler(preview.Target{Port: p.Port, Protocol: p.Protocol, Dial: dial})
	if err != nil {
		return err
	}
	if r.ContentLength != 0 {
		r.Body = &deadlineBody{ReadCloser: r.Body, control: http.NewResponseController(x)}
	}
	if r.Header.Get("Upgrade") != "" || strings.Contains(r.Header.Get("Accept"), "text/event-stream") {
		defer context.AfterFunc(s.draining, active.cancel)()
	}
	handler.ServeHTTP(x, r)
	return nil
}

func (p *previewRecord) acceptsKey(key string) bool {
	return subtle.ConstantTimeCompare([]byte(gate.Digest(key)), []byte(p.KeyHash)) == 1
}

// cookie has the id in its name, because the ports of one host share their cookies.
func (s *Server) cookie(id, key string) *http.Cookie {
	cookie := &http.Cookie{Name: keyName + "-" + id, Value: key, Path: "/", HttpOnly: true, SameSite: http.SameSiteLaxMode}
	if s.site.previews != nil && s.site.previews.Scheme == "https" {
		cookie.Name, cookie.Secure = "__Host-"+cookie.Name, true
	}
	return cookie
}

// cutKey takes the key out of a query, and leaves the rest as it is written.
func cutKey(query string) (key, rest string) {
	pairs := slices.DeleteFunc(strings.Split(query, "&"), func(pair string) bool {
		value, found := strings.CutPrefix(pair, keyName+"=")
		if found {
			key = value
		}
		return found
	})
	return key, strings.Join(pairs, "&")
}

// isNavigation goes by Accept where a browser sends no Sec-Fetch headers, as on plain HTTP.
func isNavigation(r *http.Request) bool {
	if destination := r.Header.Get("Sec-Fetch-Dest"); destination != "" {
		return r.Method == http.MethodGet && destination == "document"
	}
	return r.Method == http.MethodGet && strings.HasPrefix(r.Header.Get("Accept"), "text/html")
}

// dropKeyFromAddressBar keeps the key from the page's scripts, and from the sites that it links to.
func dropKeyFromAddressBar(x *exchange, r *http.Request, query string) {
	location := "/" + strings.TrimLeft(r.URL.EscapedPath(), "/")
	if query != "" {
		location += "?" + query
	}
	x.Header().Set("Location", location)
	x.Header().Set("Cache-Control", "no-store")
	x.WriteHeader(http.StatusSeeOther)
}

// fromAnotherPage reports whether a page of another origin made the request, other than by a link that was
// followed. SameSite cookies do not cover this, since all previews count as one site.
func fromAnotherPage(r *http.Request) bool {
	if r.Header.Get("Origin") != "" {
		return !auth.FromOrigin(r, "http://"+r.Host, "https://"+r.Host)
	}
	site := r.Header.Get("Sec-Fetch-Site")
	return (site == "same-site" || site == "cross-site") && !isNavigation(r)
}

// withoutCredentials removes this server's token and key from a request. An Authorization header that is meant for
// the sandbox stays. The proxy removes this server's cookies.
func withoutCredentials(r *http.Request, query string) *http.Request {
	r = r.Clone(r.Context())
	r.URL.RawQuery = query
	for name, mark := range map[string]string{"Authorization": auth.TeamPrefix, "Referer": keyName} {
		if slices.ContainsFunc(r.Header.Values(name), func(value string) bool { return strings.Contains(value, mark) }) {
			r.Header.Del(name)
		}
	}
	return r
}

// A deadlineBody renews the read deadline at each read, so a body may be of any size as long as it keeps coming.
type deadlineBody struct {
	io.ReadCloser
	control *http.ResponseController
	ended   bool
}

func (b *deadlineBody) Read(p []byte) (int, error) {
	// After the body's end, a deadline would interrupt the read with which the HTTP server notices that the client
	// has left.
	if !b.ended {
		_ = b.control.SetReadDeadline(time.Now().Add(writeTimeout))
	}
	n, err := b.ReadCloser.Read(p)
	b.ended = b.ended || err != nil
	return n, err
}
