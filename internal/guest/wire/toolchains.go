package wire

import "fmt"

// SSHConfigFile is where a container has [SSHConfig]. The usual distributions' ssh_config includes it.
const SSHConfigFile = "/etc/ssh/ssh_config.d/sandbox-mcp.conf"

// SSHConfig returns the system-wide settings that lead ssh through the proxy, given the guest's path in the sandbox.
// A sandbox has none of the user's known hosts, and usually no terminal on which to confirm a new one.
func SSHConfig(guest string) string {
	return fmt.Sprintf(`Host * !localhost !*.localhost !127.0.0.1 !::1
    ProxyCommand %s guest connect '%%h' %%p
Host *
    StrictHostKeyChecking accept-new
`, guest)
}

// Methods that give a fork the caches of its parent's tools, where the host cannot reach their files.
const (
	// CachesPack streams an archive of what commands have added to the caches.
	CachesPack StreamMethod[None] = "caches.pack"
	// CachesUnpack takes that archive. It answers its end with a []string: the caches that were left out.
	CachesUnpack StreamMethod[None] = "caches.unpack"
)

// Methods that help to explain a command's failure.
const (
	// PortsInUse gives the ports on which something listens on the sandbox's loopback.
	PortsInUse Method[None, []uint16] = "port.in-use"
	// FirstTime reports whether this environment has never been given the text before.
	FirstTime Method[string, bool] = "first-time"
)
