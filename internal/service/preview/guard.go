package preview

import (
	"net/http"
	"net/url"
	"strings"

	"sandbox-mcp/internal/service/auth"
)

// refusal says why a request may come from another site's page, or returns "". Other loopback
// origins pass, since a front end on one port calls its API on another.
func refusal(r *http.Request) string {
	if !isLoopback(r.Host) {
		return "This preview answers only to localhost and 127.0.0.1."
	}
	const foreign = "This preview refuses requests from other sites. Open its URL directly, or from a page on localhost."
	if page := r.Header.Get("Origin"); page != "" {
		if !isLoopbackURL(page) {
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

// isLoopback also takes the names below localhost, which browsers keep on this machine.
func isLoopback(host string) bool {
	name := auth.HostName(host)
	return auth.IsLoopback(name) || strings.HasSuffix(name, ".localhost")
}
