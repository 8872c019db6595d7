// Package origin judges the Host and Origin of an HTTP request, which is how a door keeps out the pages
// of other sites. It goes by names alone and asks no resolver, since DNS may point any name here.
package origin

import (
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// Parse returns nil for a URL that is more or less than a scheme and a host. It drops a default port.
func Parse(address string) *url.URL {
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

// Among reports whether a request comes from no page, or from a page of one of these origins.
func Among(r *http.Request, origins ...string) bool {
	for _, header := range r.Header.Values("Origin") {
		given := Parse(header)
		same := func(address string) bool {
			own := Parse(address)
			return own != nil && *own == *given
		}
		if given == nil || !slices.ContainsFunc(origins, same) {
			return false
		}
	}
	return true
}

// Name returns a host without its port, in lower case.
func Name(host string) string { return strings.ToLower((&url.URL{Host: host}).Hostname()) }

// Answers reports whether a host is localhost, one of these names, or an IP address, which cannot be rebound.
func Answers(host string, names ...string) bool {
	name := Name(host)
	return name == "localhost" || IsAddress(name) || name != "" && slices.Contains(names, name)
}

// IsAddress reports whether a name is an IP address.
func IsAddress(name string) bool {
	_, err := netip.ParseAddr(name)
	return err == nil
}

// IsLoopback reports whether a name is localhost or a loopback address.
func IsLoopback(name string) bool {
	address, err := netip.ParseAddr(name)
	return name == "localhost" || err == nil && address.IsLoopback()
}
