package team

import (
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"sandbox-mcp/internal/errs"
)

// A site is the names that the server answers to.
type site struct {
	scheme   string
	bound    string // the host that it listens on
	public   []*url.URL
	previews *url.URL // without the wildcard label; may be nil
}

func newSite(o Options, bound string) (site, error) {
	s := site{scheme: "http", bound: strings.ToLower(bound)}
	if o.TLSCert != "" {
		s.scheme = "https"
	}
	for _, address := range o.PublicURLs {
		public := parseOrigin(strings.TrimSuffix(address, mcpPath))
		if public == nil || strings.Contains(public.Host, "*") {
			return s, errs.InvalidArgument.Errorf("--public-url %q is not a server's address; write it as https://mcp.example.com", address)
		}
		s.public = append(s.public, public)
	}
	if o.PreviewURL == "" {
		return s, nil
	}
	scheme, domain, _ := strings.Cut(o.PreviewURL, "://*.")
	if s.previews = parseOrigin(scheme + "://" + domain); s.previews == nil || strings.Contains(domain, "*") || isAddress(s.previews.Hostname()) {
		return s, errs.InvalidArgument.Errorf("--preview-url %q is not a wildcard address; write it as https://*.preview.example.net", o.PreviewURL)
	}
	for _, public := range s.public {
		if _, taken := s.previewOf(public.Host); taken {
			return s, errs.InvalidArgument.Errorf("--preview-url covers %s; give previews a domain of their own", public.Host)
		}
	}
	return s, nil
}

// parseOrigin returns nil for a URL that is more or less than a scheme and a host. It drops a default port.
func parseOrigin(address string) *url.URL {
	u, err := url.Parse(strings.ToLower(strings.TrimSuffix(address, "/")))
	if err != nil || u.Hostname() == "" || *u != (url.URL{Scheme: u.Scheme, Host: u.Host}) {
		return nil
	}
	switch u.Scheme {
	case "http":
		u.Host = strings.TrimSuffix(u.Host, ":80")
	case "https":
		u.Host = strings.TrimSuffix(u.Host, ":443")
	default:
		return nil
	}
	return u
}

func hostname(host string) string { return strings.ToLower((&url.URL{Host: host}).Hostname()) }

func isAddress(name string) bool {
	_, err := netip.ParseAddr(name)
	return err == nil
}

func isLoopback(name string) bool {
	address, err := netip.ParseAddr(name)
	return name == "localhost" || err == nil && address.IsLoopback()
}

// private reports whether only this machine is meant to reach the server.
func (s site) private() bool { return isLoopback(s.bound) && len(s.public) == 0 }

// answersTo admits any IP address, since DNS rebinding needs a name.
func (s site) answersTo(host string) bool {
	name := hostname(host)
	return name == "localhost" || isAddress(name) || name != "" && name == s.bound ||
		slices.ContainsFunc(s.public, func(u *url.URL) bool { return u.Hostname() == name })
}

// trusts reports whether a request comes from no page, or from one of the server's own origin. Other
// ports of the loopback do not count, since previews are there.
func (s site) trusts(r *http.Request) bool {
	for _, header := range r.Header.Values("Origin") {
		origin := parseOrigin(header)
		if !sameOrigin(origin, parseOrigin(s.scheme+"://"+r.Host)) && !slices.ContainsFunc(s.public, func(u *url.URL) bool { return sameOrigin(origin, u) }) {
			return false
		}
	}
	return true
}

func sameOrigin(a, b *url.URL) bool { return a != nil && b != nil && *a == *b }

// previewOf returns the label of a host beneath the previews' domain.
func (s site) previewOf(host string) (label string, ok bool) {
	if s.previews == nil {
		return "", false
	}
	return strings.CutSuffix(hostname(host), "."+s.previews.Hostname())
}
