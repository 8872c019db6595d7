package docker

import (
	"cmp"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"
)

// usualSockets lists where the engines for a system listen, the likeliest first.
func usualSockets(system string, getenv func(string) string) []string {
	home := filepath.Join("/", getenv("HOME"))
	folder := func(variable, usual string) string {
		if path := getenv(variable); filepath.IsAbs(path) {
			return path
		}
		return filepath.Join(home, usual)
	}
	sockets := []string{
		defaultSocket,
		filepath.Join(home, ".docker/run/docker.sock"),     // Docker Desktop on a Mac
		filepath.Join(home, ".docker/desktop/docker.sock"), // Docker Desktop on Linux
		filepath.Join(home, ".orbstack/run/docker.sock"),
		filepath.Join(home, ".rd/docker.sock"), // Rancher Desktop
	}
	for _, colima := range []string{folder("COLIMA_HOME", ".colima"), filepath.Join(folder("XDG_CONFIG_HOME", ".config"), "colima")} {
		sockets = append(sockets, filepath.Join(colima, "default/docker.sock"))
		sockets = append(sockets, matching(colima, "*/docker.sock")...)
	}
	if run := getenv("XDG_RUNTIME_DIR"); filepath.IsAbs(run) {
		sockets = append(sockets, filepath.Join(run, "docker.sock"), filepath.Join(run, "podman/podman.sock"))
	}
	// Podman 5 has its machine's socket in TMPDIR. Only on a Mac is that folder private, so that no other user can put
	// an engine there.
	if temp := getenv("TMPDIR"); system == "darwin" && filepath.IsAbs(temp) && isPrivate(temp) {
		sockets = append(sockets, matching(temp, "podman/*-api.sock")...)
	}
	machines := filepath.Join(folder("XDG_DATA_HOME", ".local/share"), "containers/podman/machine")
	sockets = append(sockets, filepath.Join(machines, "podman.sock"))
	sockets = append(sockets, matching(machines, "*/podman.sock")...)
	return append(sockets, "/run/podman/podman.sock")
}

func isPrivate(folder string) bool {
	info, err := os.Stat(folder)
	return err == nil && info.Mode()&0o022 == 0
}

// matching lists the paths in a folder that match a pattern. The folder's own name may hold pattern characters.
func matching(folder, pattern string) []string {
	paths, _ := fs.Glob(os.DirFS(folder), pattern) // It fails only for a bad pattern.
	for i, path := range paths {
		paths[i] = filepath.Join(folder, path)
	}
	return paths
}

// chooseSocket returns the first socket that takes a connection, since an engine that has stopped often leaves its
// socket behind. If none does, it returns the first that exists, so that the error is about an engine that the user has.
func chooseSocket(paths []string) string {
	var existing string
	for _, path := range paths {
		dialer := net.Dialer{Timeout: time.Second}
		if conn, err := dialer.Dial("unix", path); err == nil {
			conn.Close()
			return path
		}
		existing = cmp.Or(existing, present(path))
	}
	return cmp.Or(existing, paths[0])
}
