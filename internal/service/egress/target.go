package egress

import (
	"encoding/binary"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/idna"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// maxName is the longest name that DNS carries.
const maxName = 253

// A target is a host and port in the one spelling that is judged, resolved and sent upstream.
type target struct {
	host string
	port int
}

func (t target) String() string { return net.JoinHostPort(t.host, strconv.Itoa(t.port)) }

// targetOf reads a URL's host and port. A URL with no scheme, as in CONNECT, must give the port.
func targetOf(u *url.URL) (target, error) {
	port := u.Port()
	if port == "" {
		port = map[string]string{"http": "80", "https": "443"}[u.Scheme]
	}
	number, err := strconv.ParseUint(port, 10, 16)
	host, ok := canonicalHost(u.Hostname())
	if err != nil || number == 0 || !ok {
		return target{}, errs.InvalidArgument.Errorf("%q is not a host with a port", text.Shorten(u.Host, maxName))
	}
	return target{host: host, port: int(number)}, nil
}

func canonicalHost(host string) (string, bool) {
	if addr, err := netip.ParseAddr(host); err == nil {
		return addr.Unmap().String(), addr.Zone() == ""
	}
	if strings.ContainsFunc(host, func(r rune) bool { return r > '~' }) {
		var err error
		if host, err = idna.Lookup.ToASCII(host); err != nil {
			return "", false
		}
	}
	host = strings.TrimSuffix(strings.ToLower(host), ".")
	labels := strings.Split(host, ".")
	if len(host) > maxName || slices.Contains(labels, "") || strings.Trim(host, "abcdefghijklmnopqrstuvwxyz0123456789-_.") != "" {
		return "", false
	}
	last := labels[len(labels)-1]
	digits, isHex := strings.CutPrefix(last, "0x")
	if strings.Trim(last, "0123456789") == "" || (isHex && strings.Trim(digits, "0123456789abcdef") == "") {
		return looseIPv4(labels)
	}
	return host, true
}

// looseIPv4 reads the spellings that C libraries accept, such as 127.1, 0177.0.0.1 and 0x7f000001.
// Left as names they would miss the rules for their address, and an upstream proxy might still dial it.
func looseIPv4(parts []string) (string, bool) {
	if len(parts) > 4 {
		return "", false
	}
	var value uint32
	for i, part := range parts {
		bits, shift := 8, 24-8*i
		if i == len(parts)-1 {
			bits, shift = 32-8*i, 0
		}
		n, err := strconv.ParseUint(part, 0, bits)
		if err != nil {
			return "", false
		}
		value |= uint32(n) << shift
	}
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, value))).String(), true
}

// fixedAddresses returns the target's addresses if it takes no lookup to know them.
func (t target) fixedAddresses() []netip.Addr {
	if addr, err := netip.ParseAddr(t.host); err == nil {
		return []netip.Addr{addr}
	}
	if t.host == "localhost" || strings.HasSuffix(t.host, ".localhost") {
		return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
	}
	return nil
}
