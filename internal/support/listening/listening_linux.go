package listening

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"strings"
)

func listeners(context.Context) []netip.AddrPort {
	return append(readTable("/proc/net/tcp"), readTable("/proc/net/tcp6")...)
}

func readTable(path string) (found []netip.AddrPort) {
	const localColumn, stateColumn, listen = 1, 3, "0A"
	table, err := os.Open(path)
	if err != nil {
		return nil // There may be no IPv6.
	}
	defer table.Close()
	for rows := bufio.NewScanner(table); rows.Scan(); {
		fields := strings.Fields(rows.Text())
		if len(fields) <= stateColumn || fields[stateColumn] != listen {
			continue
		}
		var raw []byte
		var port uint16
		if _, err := fmt.Sscanf(fields[localColumn], "%x:%x", &raw, &port); err != nil {
			continue
		}
		// The kernel prints each four bytes of an address as one number.
		for i := 0; i+4 <= len(raw); i += 4 {
			binary.NativeEndian.PutUint32(raw[i:], binary.BigEndian.Uint32(raw[i:]))
		}
		if addr, ok := netip.AddrFromSlice(raw); ok {
			found = append(found, netip.AddrPortFrom(addr, port))
		}
	}
	return found
}
