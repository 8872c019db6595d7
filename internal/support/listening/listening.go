// Package listening tells which TCP ports have a server on this machine's loopback. It reads the system's table, and
// connects to none of them.
package listening

import (
	"context"
	"net/netip"
	"slices"
)

// OnLoopback returns an address for each such port: 127.0.0.1, or ::1 for a server that takes only that. It returns
// none if the table cannot be read.
func OnLoopback(ctx context.Context) []netip.AddrPort {
	ipv4 := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	var found []netip.AddrPort
	for _, bound := range listeners(ctx) {
		switch addr := bound.Addr().Unmap(); {
		case addr == ipv4 || addr.IsUnspecified():
			found = append(found, netip.AddrPortFrom(ipv4, bound.Port()))
		case addr == netip.IPv6Loopback():
			found = append(found, bound)
		}
	}
	slices.SortFunc(found, netip.AddrPort.Compare)
	seen := map[uint16]bool{}
	return slices.DeleteFunc(found, func(address netip.AddrPort) bool {
		again := seen[address.Port()]
		seen[address.Port()] = true
		return again
	})
}
