package team

import (
	"net/http"
	"net/url"
	"strings"

	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/support/errs"
)

// A site is the names that the server answers to.
type site struct {
	scheme   string
	names    []string // the host that it listens on, and then those of public
	public   []string // origins
	previews *url.URL // without the wildcard label; may be nil
}

func newSite(o Options, bound string) (site, error) {
	s := site{scheme: "http", names: []string{strings.ToLower(bound)}}
	if o.TLSCert != "" {
		s.scheme = "https"
	}
	for _, address := range o.PublicURLs {
		public := auth.ParseOrigin(strings.TrimSuffix(address, mcpPath))
		if public == nil || strings.Contains(public.Host, "*") {
			return s, errs.InvalidArgument.Errorf("--public-url %q is not a server's address; write it as https://mcp.example.com", address)
		}
		s.public, s.names = append(s.public, public.String()), append(s.names, public.Hostname())
	}
	if o.PreviewURL == "" {
		return s, nil
	}
	scheme, domain, _ := strings.Cut(o.PreviewURL, "://*.")
	if s.previews = auth.ParseOrigin(scheme + "://" + domain); s.previews == nil || strings.Contains(domain, "*") || auth.IsAddress(s.previews.Hostname()) {
		return s, errs.InvalidArgument.Errorf("--preview-url %q is not a wildcard address; write it as https://*.preview.example.net", o.PreviewURL)
	}
	for _, name := range s.names[1:] {
		if _, taken := s.previewOf(name); taken {
			return s, errs.InvalidArgument.Errorf("--preview-url covers %s; give previews a domain of their own", name)
		}
	}
	return s, nil
}

// private reports whether only this machine is meant to reach the server.
func (s site) private() bool { return auth.IsLoopback(s.names[0]) && len(s.public) == 0 }

func (s site) answersTo(host string) bool { return auth.KnownHost(host, s.names...) }

// trusts reports whether a request comes from no page, or from one of the server's own origin. Other
// ports of the loopback do not count, since previews are there.
func (s site) trusts(r *http.Request) bool {
	return auth.FromOrigin(r, append([]string{s.scheme + "://" + r.Host}, s.public...)...)
}

// previewOf returns the label of a host beneath the previews' domain.
func (s site) previewOf(host string) (label string, ok bool) {
	if s.previews == nil {
		return "", false
	}
	return strings.CutSuffix(auth.HostName(host), "."+s.previews.Hostname())
}
