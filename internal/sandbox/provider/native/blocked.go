package native

import (
	"io/fs"
	"strings"
)

// Blocks are the settings of a system that keep an ordinary user from making namespaces.
type Blocks struct {
	Sysctls  []string // the NAME=VALUE settings that would allow them
	AppArmor bool     // they are allowed only to programs with a profile that says so
}

// FindBlocks reads the settings from /proc in system, which is the root folder.
func FindBlocks(system fs.FS) Blocks {
	is := func(name, value string) bool {
		content, _ := fs.ReadFile(system, "proc/sys/"+name)
		return strings.TrimSpace(string(content)) == value
	}
	b := Blocks{AppArmor: is("kernel/apparmor_restrict_unprivileged_userns", "1")}
	for _, kind := range []string{"user", "mnt", "pid", "net", "ipc", "uts"} {
		if name := "max_" + kind + "_namespaces"; is("user/"+name, "0") {
			b.Sysctls = append(b.Sysctls, "user."+name+"=15000")
		}
	}
	if is("kernel/unprivileged_userns_clone", "0") {
		b.Sysctls = append(b.Sysctls, "kernel.unprivileged_userns_clone=1")
	}
	return b
}
