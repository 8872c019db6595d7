package listening

import (
	"context"
	"net"
	"net/netip"
	"os/exec"
	"strings"
)

// listeners reads lines such as "tcp4 0 0 127.0.0.1.5432 *.* LISTEN".
func listeners(ctx context.Context) (found []netip.AddrPort) {
	const localColumn, stateColumn = 3, 5
	table, _ := exec.CommandContext(ctx, "/usr/sbin/netstat", "-an", "-p", "tcp").Output()
	for row := range strings.Lines(string(table)) {
		fields := strings.Fields(row)
		if len(fields) <= stateColumn || fields[stateColumn] != "LISTEN" {
			continue
		}
		local := strings.Replace(fields[localColumn], "*", "0.0.0.0", 1)
		dot := strings.LastIndexByte(local, '.')
		if address, err := netip.ParseAddrPort(net.JoinHostPort(local[:max(dot, 0)], local[dot+1:])); err == nil {
			found = append(found, address)
		}
	}
	return found
}
