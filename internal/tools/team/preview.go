package team

import (
	"context"
	"crypto/subtle"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/service/preview"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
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
		return s.forward(x, s.withoutCredentials(r, query), active, p)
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
func (s *Server) withoutCredentials(r *http.Request, query string) *http.Request {
	r = r.Clone(r.Context())
	r.URL.RawQuery = query
	if slices.ContainsFunc(r.Header.Values("Authorization"), s.isOwnToken) {
		r.Header.Del("Authorization")
	}
	if slices.ContainsFunc(r.Header.Values("Referer"), func(value string) bool { return strings.Contains(value, keyName) }) {
		r.Header.Del("Referer")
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

const (
	previewKind = "team-preview"
	// previewLifetime counts from the latest call of the tool.
	previewLifetime = 24 * time.Hour
	maxPreviews     = 64 // for each token

	labelDigits, keyDigits = 20, 40
)

// A previewRecord is stored without a tenant, since a request names only the preview's id. That id starts with the
// id of its token. The JSON form is part of the state format.
type previewRecord struct {
	ID        string           `json:"id"`
	Token     string           `json:"token"`
	Tenant    string           `json:"tenant"`
	Sandbox   string           `json:"sandbox"`
	Port      int              `json:"port"`
	Protocol  preview.Protocol `json:"protocol"`
	KeyHash   string           `json:"key_hash"`
	ExpiresAt time.Time        `json:"expires_at"`
}

func previewRecords(records record.Store) record.Table[previewRecord] {
	return record.NewTable[previewRecord](records, previewKind)
}

// publish opens a preview and returns its URL. The name and key are derived from the secret of the caller's token, so
// the URL is the same each time.
func (s *Server) publish(ctx context.Context, caller service.Caller, target preview.Target) (string, error) {
	if s.site.previews == nil && !s.site.private() {
		return "", errs.Unavailable.Errorf("this server has no address for previews; ask its operator to set --preview-url")
	}
	a := admissionOf(ctx)
	derive := func(use string) string {
		return gate.Digest(use, a.exchange.secret, caller.Sandbox, strconv.Itoa(target.Port), string(target.Protocol))
	}
	key, tokenID := derive("key")[:keyDigits], a.exchange.token.ID
	p := previewRecord{
		ID: tokenID + derive("label")[:labelDigits], Token: tokenID, Tenant: caller.Tenant, Sandbox: caller.Sandbox,
		Port: target.Port, Protocol: target.Protocol, KeyHash: gate.Digest(key),
	}
	if err := s.savePreview(ctx, p); err != nil {
		return "", err
	}
	address := url.URL{Scheme: "http", Path: "/", RawQuery: keyName + "=" + key}
	if domain := s.site.previews; domain != nil {
		address.Scheme, address.Host = domain.Scheme, p.ID+"."+domain.Host
	} else if port, err := s.portFor(p.ID); err == nil {
		address.Host = port.String()
	} else {
		return "", err
	}
	if target.Protocol != preview.HTTP {
		address.Scheme = "ws" + address.Scheme[len("http"):]
	}
	return address.String(), nil
}

// unpublish ends the previews of a port, whichever of the tenant's tokens made them.
func (s *Server) unpublish(ctx context.Context, caller service.Caller, port int) error {
	records, err := s.records(ctx)
	if err != nil {
		return err
	}
	_, err = dropPreviews(ctx, records, "", func(p previewRecord) bool {
		return p.Tenant == caller.Tenant && p.Sandbox == caller.Sandbox && p.Port == port
	})
	return err
}

func (s *Server) savePreview(ctx context.Context, p previewRecord) error {
	records, err := s.records(ctx)
	if err != nil {
		return err
	}
	now, err := records.Now(ctx)
	if err != nil {
		return err
	}
	kept, err := dropPreviews(ctx, records, p.Token, func(old previewRecord) bool { return now.After(old.ExpiresAt) })
	if err != nil {
		return err
	}
	delete(kept, p.ID)
	if len(kept) >= maxPreviews {
		return errs.LimitExceeded.Errorf("you have %d previews, which is the limit; close one first", maxPreviews)
	}
	p.ExpiresAt = now.Add(previewLifetime)
	return previewRecords(records).Put(ctx, "", p.ID, p)
}

// dropPreviews deletes some of the previews whose ids have a prefix, and returns the ids of the others.
func dropPreviews(ctx context.Context, records record.Store, prefix string, drop func(previewRecord) bool) (map[string]bool, error) {
	all, err := previewRecords(records).List(ctx, "", prefix)
	if errors.Is(err, errs.Corrupt) {
		err = nil // A damaged one serves nothing.
	}
	kept := map[string]bool{}
	for _, p := range all {
		if !drop(p) {
			kept[p.ID] = true
		} else if err == nil {
			err = previewRecords(records).Delete(ctx, "", p.ID)
		}
	}
	return kept, err
}

// ClosingPreviews makes a service end a sandbox's previews with the sandbox, so that their URLs do not
// lead to a later one of the same name. Any process that can remove a tenant's sandbox needs it.
func ClosingPreviews(options service.Options) service.Options {
	next, log := options.Removed, options.Log
	options.Removed = func(ctx context.Context, info sandbox.Info, records record.Store) {
		if info.Tenant != "" {
			_, err := dropPreviews(ctx, records, "", func(p previewRecord) bool { return p.Tenant == info.Tenant && p.Sandbox == info.Name })
			if err != nil && log != nil {
				log.Warn("the previews of a removed sandbox stay until they expire", "sandbox", info.Name, "error", err)
			}
		}
		if next != nil {
			next(ctx, info, records)
		}
	}
	return options
}

// find returns a preview and the token that made it, or nils unless both are live.
func (s *Server) findPreview(ctx context.Context, id string) (*previewRecord, *auth.TeamToken, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	records, err := s.records(ctx)
	if err != nil {
		return nil, nil, err
	}
	p, err := previewRecords(records).Get(ctx, "", id)
	if p == nil {
		return nil, nil, err
	}
	now, err := records.Now(ctx)
	if err != nil || now.After(p.ExpiresAt) {
		return nil, nil, err
	}
	creator, err := auth.NewTeamTokens(records).Get(ctx, p.Token)
	if creator == nil {
		return nil, nil, err
	}
	return p, creator, nil
}

// ports holds a loopback listener for each preview on a private server. Such a server has no wildcard domain, so a
// port is what gives each preview its own origin.
type ports struct {
	mu      sync.Mutex
	open    map[string]net.Listener
	refused bool
}

func (p *ports) refuseMore() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refused = true
}

func (s *Server) portFor(id string) (net.Addr, error) {
	s.ports.mu.Lock()
	defer s.ports.mu.Unlock()
	if s.ports.refused {
		return nil, errs.Unavailable.Errorf("the server is stopping, and opens no more previews")
	}
	if s.ports.open[id] == nil {
		listener, err := s.open("127.0.0.1:0", listenerRole{preview: id})
		if err != nil {
			return nil, err
		}
		s.ports.open[id] = listener
		s.tasks.Go(func() { _ = s.http.Serve(listener) }) // It ends when the listener is closed.
	}
	return s.ports.open[id].Addr(), nil
}

func (s *Server) closeDeadPorts(ctx context.Context) {
	s.ports.mu.Lock()
	defer s.ports.mu.Unlock()
	for id, listener := range s.ports.open {
		if p, _, err := s.findPreview(ctx, id); err != nil {
			return
		} else if p == nil {
			_ = listener.Close()
			delete(s.ports.open, id)
		}
	}
}
