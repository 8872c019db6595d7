package preview

import (
	"net/http"
	"net/netip"
	"net/url"
	"strings"
)

// refusal says why a request may come from another site's page, or returns "". Other loopback
// origins pass, since a front end on one port calls its API on another.
func refusal(r *http.Request) string {
	if !isLoopback(r.Host) {
		return "This preview answers only to localhost and 127.0.0.1."
	}
	const foreign = "This preview refuses requests from other sites. Open its URL directly, or from a page on localhost."
	if origin := r.Header.Get("Origin"); origin != "" {
		if !isLoopbackURL(origin) {
			return foreign
		}
		return ""
	}
	// Scripts, images and frames are fetched without an Origin. Following a link is fine.
	followsLink := r.Method == http.MethodGet && r.Header.Get("Sec-Fetch-Dest") == "document"
	if r.Header.Get("Sec-Fetch-Site") == "cross-site" && !followsLink && !isLoopbackURL(r.Referer()) {
		return foreign
	}
	return ""
}

func isLoopbackURL(address string) bool {
	parsed, err := url.Parse(address)
	return err == nil && isLoopback(parsed.Host)
}

// isLoopback judges a host, with or without a port, by its name alone: DNS may lie.
func isLoopback(host string) bool {
	name := strings.ToLower((&url.URL{Host: host}).Hostname())
	if address, err := netip.ParseAddr(name); err == nil {
		return address.IsLoopback()
	}
	return name == "localhost" || strings.HasSuffix(name, ".localhost")
}
