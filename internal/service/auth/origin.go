package auth

import (
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// These checks keep out the pages of other sites. They go by names alone and ask no resolver, since DNS
// may point any name at this machine.

// ParseOrigin parses a URL that consists of exactly a scheme and a host, and returns nil for any other.
// It drops a default port.
func ParseOrigin(address string) *url.URL {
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

// FromOrigin reports whether a request comes from no page, or from a page of one of these origins.
func FromOrigin(r *http.Request, origins ...string) bool {
	for _, header := range r.Header.Values("Origin") {
		given := ParseOrigin(header)
		same := func(address string) bool {
			own := ParseOrigin(address)
			return own != nil && *own == *given
		}
		if given == nil || !slices.ContainsFunc(origins, same) {
			return false
		}
	}
	return true
}

// HostName returns a host without its port, in lower case.
func HostName(host string) string { return strings.ToLower((&url.URL{Host: host}).Hostname()) }

// KnownHost reports whether a host is localhost, one of these names, or an IP address, which cannot be rebound.
func KnownHost(host string, names ...string) bool {
	name := HostName(host)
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
