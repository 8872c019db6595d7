package policy

import (
	"net/netip"
	"slices"
)

// RuleHostService is the [Part.Rule] of an address from [Policy.WithHostPorts].
const RuleHostService = "host service"

// WithHostPorts returns a policy that asks about these addresses on the host's loopback, where this one denies them
// only because no rule names them. Whatever else denies one still does.
func (p *Policy) WithHostPorts(addresses ...netip.AddrPort) *Policy {
	if len(addresses) == 0 {
		return p
	}
	user := *p.layers[0]
	user.hostPorts = slices.Concat(user.hostPorts, addresses)
	asking := *p
	asking.layers = append([]*layer{&user}, p.layers[1:]...)
	return &asking
}

// LoopbackAddresses returns those of a list of host:port that are an address on the loopback.
func LoopbackAddresses(hosts ...string) (addresses []netip.AddrPort) {
	for _, host := range hosts {
		if address, err := netip.ParseAddrPort(host); err == nil && address.Addr().IsLoopback() {
			addresses = append(addresses, address)
		}
	}
	return addresses
}
