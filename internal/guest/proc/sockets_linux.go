package proc

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"sandbox-mcp/internal/guest/threads"
)

// socketsFrom returns the TCP sockets with a local port, as the links in /proc/PID/fd name them.
func socketsFrom(port int) (sockets []string) {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	const localAddress, inode = 1, 9 // columns
	suffix := fmt.Sprintf(":%04X", port)
	for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		rows, _ := os.ReadFile(table) // There may be no IPv6.
		for row := range strings.Lines(string(rows)) {
			if fields := strings.Fields(row); len(fields) > inode && strings.HasSuffix(fields[localAddress], suffix) {
				sockets = append(sockets, "socket:["+fields[inode]+"]")
			}
		}
	}
	return sockets
}

// hasOpen reports whether a process has one of the sockets open.
func hasOpen(pid int, sockets []string) bool {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	folder := fmt.Sprintf("/proc/%d/fd/", pid)
	files, _ := os.ReadDir(folder) // It may have ended.
	return slices.ContainsFunc(files, func(file os.DirEntry) bool {
		target, _ := os.Readlink(folder + file.Name())
		return slices.Contains(sockets, target)
	})
}
