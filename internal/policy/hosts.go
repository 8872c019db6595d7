package policy

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"sandbox-mcp/internal/support/errs"
)

// A hostRule is a compiled entry of hosts. Exactly one of name and addresses is set.
type hostRule struct {
	decision  Decision
	source    string
	name      string // may hold wildcards
	addresses netip.Prefix
	port      int // 0 for any
}

// Host judges a connection by the name or address that was asked for. If the verdict lets it go on,
// resolve the name and put each address through [Policy.Address] before dialling it.
func (p *Policy) Host(host string, port int) Verdict {
	host = canonicalHost(host)
	addr, _ := netip.ParseAddr(host)
	return p.connection(host, port, addr, Deny)
}

// Address judges a connection to host, which resolved to addr. It is never looser than [Policy.Host]. A private
// address is denied unless a rule names it by its address, by a range or, for loopback, as "localhost". Neither a
// wildcard nor another name that resolves to the address counts.
func (p *Policy) Address(host string, port int, addr netip.Addr) Verdict {
	return p.connection(canonicalHost(host), port, addr.Unmap().WithZone(""), Deny)
}

// Registry is [Policy.Address] for one of the user's own package registries. A private address that no rule names asks,
// since such a registry is often a mirror on their own network. A link-local one may be a cloud's metadata service, and
// stays denied.
func (p *Policy) Registry(host string, port int, addr netip.Addr) Verdict {
	if addr = addr.Unmap(); !addr.IsGlobalUnicast() && !addr.IsLoopback() {
		return p.Address(host, port, addr)
	}
	return p.connection(canonicalHost(host), port, addr.WithZone(""), Ask)
}

// connection gives a private address that no rule names the decision private.
func (p *Policy) connection(host string, port int, addr netip.Addr, private Decision) Verdict {
	subject := HostPort(host, port)
	granted := slices.ContainsFunc(p.grants.Hosts, func(g string) bool { return strings.EqualFold(g, subject) })
	return p.decide(KindNetwork, subject, granted, func(l *layer) ruling {
		return l.connection(host, port, addr, private)
	}).withAlways(Grants{Hosts: []string{subject}})
}

func (l *layer) connection(host string, port int, addr netip.Addr, private Decision) ruling {
	if isLocalhost(host) && !addr.IsValid() { // either of its addresses may be the one that a rule names
		v4, v6 := l.connection(host, port, loopback4(), private), l.connection(host, port, netip.IPv6Loopback(), private)
		if v6.decision.rank() < v4.decision.rank() {
			return v6
		}
		return v4
	}
	_, err := netip.ParseAddr(host)
	literal := err == nil || isLocalhost(host)
	var byName, byAddress ruling
	for _, r := range l.hosts {
		if r.port != 0 && r.port != port {
			continue
		}
		names := r.names(addr)
		if names {
			byAddress = byAddress.stricter(matched(r.decision, r.source))
		}
		if (names && literal) || (r.name != "" && wildcard(r.name, host)) {
			byName = byName.stricter(matched(r.decision, r.source))
		}
	}
	if byName.decision == "" {
		byName = l.network()
	}
	if byAddress.decision == "" && byName.decision != Deny && err == nil && slices.Contains(l.hostPorts, netip.AddrPortFrom(addr, uint16(port))) {
		return ruling{Ask, RuleHostService, "it is a service on your machine, and no hosts rule names it"}
	}
	// An untrusted layer can only tighten, so only the user's own layer has to name a private address.
	if byAddress.decision == "" && Private(addr) && !l.untrusted {
		byAddress = ruling{private, "private address", addr.String() + " is a loopback, private or link-local address, and no hosts rule names it"}
	}
	return byName.stricter(byAddress)
}

// names reports whether the rule names the address explicitly.
func (r hostRule) names(addr netip.Addr) bool {
	if r.name == "localhost" {
		return addr == loopback4() || addr == netip.IPv6Loopback()
	}
	// A range wider than the widest private one, such as 0.0.0.0/0, is a wildcard.
	const widestPrivate = 7
	return r.addresses.Contains(addr) && (r.addresses.Bits() >= widestPrivate || r.decision == Deny || !Private(addr))
}

func loopback4() netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, 1}) }

func isLocalhost(host string) bool {
	return host == "localhost" || strings.HasSuffix(host, ".localhost")
}

// LoopbackPorts returns, in order, the addresses on the host's loopback that a rule names with a port, or that are
// from [Policy.WithHostPorts], and that the policy as a whole does not deny. These are the ones to forward into a sandbox.
func (p *Policy) LoopbackPorts() []netip.AddrPort {
	out := slices.Clone(p.layers[0].hostPorts)
	for _, r := range p.layers[0].hosts {
		addr := r.addresses.Addr()
		if r.name == "localhost" {
			addr = loopback4()
		} else if !r.addresses.IsSingleIP() {
			continue
		}
		if r.port != 0 && addr.IsLoopback() {
			out = append(out, netip.AddrPortFrom(addr, uint16(r.port)))
		}
	}
	out = slices.DeleteFunc(out, func(a netip.AddrPort) bool { return p.Host(a.Addr().String(), int(a.Port())).Decision == Deny })
	slices.SortFunc(out, netip.AddrPort.Compare)
	return slices.Compact(out)
}

// Private reports whether addr is not on the public internet: loopback, private, shared, link-local,
// multicast or unspecified, even when it is wrapped in an IPv6 address.
func Private(addr netip.Addr) bool {
	if !addr.IsValid() {
		return false
	}
	addr = addr.Unmap()
	if !addr.IsGlobalUnicast() || addr.IsPrivate() {
		return true
	}
	if addr.Is4() {
		b := addr.As4()
		shared := b[0] == 100 && b[1]&0xc0 == 64
		return b[0] == 0 || b[0] >= 240 || shared || [3]byte(b[:3]) == [3]byte{192, 0, 0}
	}
	switch b := addr.As16(); {
	case [12]byte(b[:12]) == [12]byte{0, 0x64, 0xff, 0x9b}, [12]byte(b[:12]) == [12]byte{}: // NAT64, IPv4-compatible
		return Private(netip.AddrFrom4([4]byte(b[12:])))
	case b[0] == 0x20 && b[1] == 0x02: // 6to4
		return Private(netip.AddrFrom4([4]byte(b[2:6])))
	default: // site-local, and NAT64 for local use
		return (b[0] == 0xfe && b[1]&0xc0 == 0xc0) || [6]byte(b[:6]) == [6]byte{0, 0x64, 0xff, 0x9b, 0, 1}
	}
}

// HostPort returns the one spelling of a host and port that verdicts and grants use.
func HostPort(host string, port int) string {
	return net.JoinHostPort(canonicalHost(host), strconv.Itoa(port))
}

func canonicalHost(host string) string {
	host = strings.TrimRight(strings.ToLower(host), ".")
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		host = host[1 : len(host)-1]
	}
	if addr, err := netip.ParseAddr(host); err == nil {
		return addr.Unmap().WithZone("").String()
	}
	return host
}

// CheckHostPattern says what is wrong with an entry of hosts, or returns nil.
func CheckHostPattern(pattern string) error {
	_, err := compileHost(Allow, pattern)
	return err
}

func compileHosts(lists Lists) ([]hostRule, error) {
	var rules []hostRule
	for decision, pattern := range lists.all {
		r, err := compileHost(decision, pattern)
		if err != nil {
			return nil, err
		}
		rules = append(rules, r)
	}
	return rules, nil
}

func compileHost(decision Decision, pattern string) (hostRule, error) {
	r := hostRule{decision: decision, source: pattern}
	bad := func(why string) (hostRule, error) {
		return r, errs.InvalidArgument.Errorf(
			"the hosts rule %q %s; write a host, host:port, *.domain, [IPv6]:port or an address range", pattern, why)
	}
	if strings.Contains(pattern, "://") {
		return bad("is a URL")
	}
	host := strings.TrimSpace(pattern)
	if h, port, err := net.SplitHostPort(host); err == nil {
		n, err := strconv.ParseUint(port, 10, 16)
		if port != "*" && (err != nil || n == 0) {
			return bad("has no port between 1 and 65535")
		}
		host, r.port = h, int(n)
	}
	host = canonicalHost(host)
	if addr, err := netip.ParseAddr(host); err == nil {
		r.addresses = netip.PrefixFrom(addr, addr.BitLen())
	} else if prefix, err := netip.ParsePrefix(host); err == nil {
		r.addresses = prefix.Masked()
	} else if r.name = host; host == "" || strings.Trim(host, "abcdefghijklmnopqrstuvwxyz0123456789-_.*") != "" {
		return bad("is not a host name or address")
	}
	return r, nil
}
