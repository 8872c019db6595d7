package native

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
)

const hostname = "sandbox"

// systemFolders hold programs and their settings. /run, /tmp and the rest of /var hold sockets and data.
func systemFolders() []string {
	return []string{
		"/usr", "/etc", "/opt", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/gnu/store",
		"/var/lib/dpkg", "/var/lib/ca-certificates", "/var/cache/fontconfig",
	}
}

// addSystem shows the system's folders. For root, each is mounted through idMapped, and those mounts are returned for
// the sandbox's first process to inherit.
func (plan *mountPlan) addSystem(idMapped func(path string) (*os.File, error)) (inherited []*os.File) {
	var folders, unmapped []string
	for _, path := range systemFolders() {
		if exists(path) {
			folders = append(folders, plan.follow(path))
		}
	}
	for i, path := range folders {
		if withinAny(path, folders[:i]...) {
			continue
		}
		m := mount{Kind: readOnly, Source: path, Target: path}
		if os.Geteuid() == 0 {
			if tree, err := idMapped(path); err == nil {
				inherited = append(inherited, tree)
				m.Inherited = len(inherited)
			} else {
				unmapped = append(unmapped, path)
			}
		}
		plan.add(m)
	}
	if len(unmapped) > 0 {
		plan.hideRootOnly(unmapped)
	}
	return inherited
}

// addKernel adds /dev, /proc and /sys.
func (plan *mountPlan) addKernel(groups []group) {
	plan.add(
		mount{Kind: empty, Target: "/run"},
		mount{Kind: special, Source: "proc", Target: "/proc"},
		mount{Kind: special, Source: "devpts", Target: "/dev/pts"},
		mount{Kind: special, Source: "tmpfs", Target: "/dev/shm"},
		mount{Kind: special, Source: "sysfs", Target: "/sys", Optional: true},
		mount{Kind: link, Source: "pts/ptmx", Target: "/dev/ptmx"},
		mount{Kind: link, Source: "/proc/self/fd", Target: "/dev/fd"},
	)
	for fd, name := range []string{"stdin", "stdout", "stderr"} {
		plan.add(mount{Kind: link, Source: fmt.Sprint("/proc/self/fd/", fd), Target: "/dev/" + name})
	}
	for _, name := range []string{"null", "zero", "full", "random", "urandom", "tty"} {
		if path := "/dev/" + name; exists(path) {
			plan.add(mount{Kind: device, Source: path, Target: path})
		}
	}
	plan.add(mount{Kind: hide, Target: "/proc/keys"})
	if os.Geteuid() == 0 {
		plan.guardKernel()
	} else {
		plan.add(mount{Kind: freeze, Target: "/proc/sys"})
	}
	// Runtimes size their heaps and thread pools by these files, and the guest reads there which limit was hit.
	if len(groups) > 0 && groups[0].Controller != "" {
		plan.add(mount{Kind: empty, Target: cgroupRoot})
	}
	for _, g := range groups {
		plan.add(mount{Kind: readOnly, Source: g.Path, Target: filepath.Join(cgroupRoot, g.Controller)})
	}
}

// guardKernel covers what root may read, write or chmod by ownership alone, with no capability.
func (plan *mountPlan) guardKernel() {
	for _, path := range []string{"/sys/firmware", "/sys/devices/virtual/dmi", "/sys/devices/virtual/powercap", "/sys/kernel/slab", "/sys/module"} {
		plan.add(mount{Kind: hide, Target: path})
	}
	plan.add(mount{Kind: freeze, Target: "/proc/sys"})
}

// procGuards does the same for the entries of /proc. Other users need none.
func procGuards() (guards []mount) {
	if os.Geteuid() != 0 {
		return nil
	}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if name := entry.Name(); name[0] <= '9' || name == "keys" || entry.Type() == fs.ModeSymlink {
			continue
		}
		m := mount{Kind: freeze, Target: "/proc/" + entry.Name()}
		if info, err := entry.Info(); err != nil || rootOnly(info) {
			m.Kind = hide
		}
		guards = append(guards, m)
	}
	return guards
}

// addIdentity writes the /etc/hosts and /etc/passwd that programs need to look up the sandbox's host name, a user whom
// only a directory service knows, and the home folder. Java and ssh take that from there, and not from HOME.
func (plan *mountPlan) addIdentity() error {
	files := map[string][]byte{"hosts": []byte("127.0.0.1 localhost " + hostname + "\n::1 localhost\n")}
	users, _ := os.ReadFile("/etc/passwd")
	_, entry, _ := bytes.Cut(users, fmt.Appendf(nil, ":x:%d:", os.Geteuid()))
	entry, _, _ = bytes.Cut(entry, []byte("\n"))
	if !bytes.Contains(entry, []byte(":"+plan.home+":")) {
		name := plan.variables["USER"]
		if name == "" || strings.ContainsAny(name, ":\n") {
			name = "user"
		}
		var others []byte
		for line := range bytes.Lines(users) {
			if known, _, ok := bytes.Cut(line, fmt.Appendf(nil, ":x:%d:", os.Geteuid())); ok {
				name = string(known)
			} else {
				others = append(others, line...)
			}
		}
		files["passwd"] = fmt.Appendf(nil, "%s:x:%d:%d::%s:/bin/sh\n%s", name, os.Geteuid(), os.Getegid(), plan.home, others)
	}
	for name, content := range files {
		if !exists("/etc", name) {
			continue
		}
		if err := os.WriteFile(plan.folder.Path(name), content, 0o644); err != nil {
			return err
		}
		plan.add(mount{Kind: readOnly, Source: plan.folder.Path(name), Target: plan.follow("/etc/" + name)})
	}
	return nil
}

// addSSH replaces ssh's system-wide settings, and shows the program that they name. The host's would not serve: they
// are for its network, and ssh refuses an included file whose owner is unknown in the user namespace.
func (plan *mountPlan) addSSH() error {
	const settings, guest = "/etc/ssh/ssh_config", "/.sandbox-mcp/sandbox-mcp"
	if !exists(settings) || !exists(plan.binary) {
		return nil
	}
	plan.add(
		mount{Kind: readOnly, Source: plan.realPath(plan.binary), Target: guest, Optional: true},
		mount{Kind: readOnly, Source: plan.folder.Path("ssh_config"), Target: plan.follow(settings)},
	)
	return os.WriteFile(plan.folder.Path("ssh_config"), []byte(wire.SSHConfig(guest)), 0o644)
}

// hostSockets lists the sockets that listen on the host. A read-only mount does not stop a connection.
func (r resolver) hostSockets() []string {
	table, _ := os.ReadFile("/proc/net/unix")
	var paths []string
	for line := range strings.Lines(string(table)) {
		if _, path, ok := strings.Cut(strings.TrimSuffix(line, "\n"), " /"); ok {
			paths = append(paths, "/"+path)
		}
	}
	slices.Sort(paths)
	var sockets []string
	for _, path := range slices.Compact(paths) {
		if info, err := os.Stat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
			sockets = append(sockets, r.realPath(path))
		}
	}
	return sockets
}

// maxLinks is the kernel's bound on the links in one path.
const maxLinks = 40

// within is [tree.Within], except that nothing is within "".
func within(path, dir string) bool { return dir != "" && tree.Within(path, dir) }

func withinAny(path string, dirs ...string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool { return within(path, dir) })
}

func exists(path ...string) bool {
	_, err := os.Stat(filepath.Join(path...))
	return err == nil
}

// A resolver remembers the text of each link that it has read, and "" for each path that is no link. A plan resolves
// hundreds of paths, and most begin alike.
type resolver map[string]string

// resolve returns the path without links, and the links that lead there. Parts that are missing stay as they are.
func (r resolver) resolve(path string) (resolved string, links []mount) {
	resolved = "/"
	pending := strings.Split(path, "/")
	for len(pending) > 0 {
		next := filepath.Join(resolved, pending[0])
		pending = pending[1:]
		text, known := r[next]
		if !known {
			text, _ = os.Readlink(next) // It is no link.
			r[next] = text
		}
		if text == "" || len(links) == maxLinks {
			resolved = next
			continue
		}
		links = append(links, mount{Kind: link, Target: next, Source: text, Optional: true})
		if filepath.IsAbs(text) {
			resolved = "/"
		}
		pending = append(strings.Split(text, "/"), pending...)
	}
	return resolved, links
}

// realPath returns the absolute path without links, or "" for "".
func (r resolver) realPath(path string) string {
	if path == "" {
		return ""
	}
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	resolved, _ := r.resolve(path)
	return resolved
}

func realPath(path string) string { return resolver{}.realPath(path) }

func read(path string) string {
	content, _ := os.ReadFile(path) // A missing file counts as empty.
	return string(content)
}
