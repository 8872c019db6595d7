package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/support/text"
)

const (
	// A watch covers one folder, and a large project has some tens of thousands.
	enoughWatches   = 65_536
	enoughInstances = 128

	enoughSpace  = 2 << 30
	leastSpace   = 16 << 20
	enoughInodes = 100_000
)

// sysctl returns a number from /proc/sys, or -1 if this system has none of that name.
func sysctl(system fs.FS, name string) int64 {
	content, _ := fs.ReadFile(system, "proc/sys/"+name)
	value, err := strconv.ParseInt(strings.TrimSpace(string(content)), 10, 64)
	if err != nil {
		return -1
	}
	return value
}

func checkInotify(system fs.FS) (findings []Finding) {
	for _, limit := range []struct {
		name   string
		enough int64
	}{{"watches", enoughWatches}, {"instances", enoughInstances}} {
		value := sysctl(system, "fs/inotify/max_user_"+limit.name)
		if value < 0 {
			continue
		}
		f := Finding{Status: OK, Subject: "inotify " + limit.name, Detail: strconv.FormatInt(value, 10)}
		if value < limit.enough {
			f.Status, f.Detail = Warning, f.Detail+"; where they run out, each call scans the whole workspace"
			f.Remedy = fmt.Sprintf("echo fs.inotify.max_user_%s=%d | sudo tee -a /etc/sysctl.d/60-sandbox-mcp.conf && sudo sysctl --system",
				limit.name, 8*limit.enough)
		}
		findings = append(findings, f)
	}
	return findings
}

const moveState = "choose another folder with --state-dir or SANDBOX_MCP_STATE_DIR"

// checkDisk looks at the state folder, or at the folder in which it would be made.
func checkDisk(stateDir string) []Finding {
	dir := stateDir
	info, err := os.Stat(dir)
	for errors.Is(err, fs.ErrNotExist) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
		info, err = os.Stat(dir)
	}
	if err == nil && !info.IsDir() {
		err = unix.ENOTDIR
	}
	if err == nil {
		err = unix.Access(dir, unix.W_OK|unix.X_OK)
	}
	var disk unix.Statfs_t
	if err == nil {
		err = unix.Statfs(dir, &disk)
	}
	if err != nil {
		return []Finding{{Status: Failed, Subject: "state folder", Detail: fmt.Sprintf("cannot write to %s: %v", dir, err), Remedy: moveState}}
	}
	folder := Finding{Status: OK, Subject: "state folder", Detail: stateDir}
	if dir == stateDir && info.Mode()&0o077 != 0 {
		folder.Status, folder.Detail, folder.Remedy = Warning, stateDir+" is open to other users", "chmod 700 "+text.Quote(stateDir)
	}
	return []Finding{folder, checkSpace(int64(disk.Bavail)*int64(disk.Bsize), disk.Ffree, disk.Files)} //nolint:unconvert // Its type differs between systems.
}

// checkSpace checks the free bytes and inodes. A file system that makes inodes as needed reports a total of 0.
func checkSpace(bytes int64, inodes, totalInodes uint64) Finding {
	f := Finding{Status: Warning, Subject: "disk", Detail: text.Size(bytes) + " free"}
	f.Remedy = "remove sandboxes with `sandbox-mcp rm` and run `sandbox-mcp gc`, or " + moveState
	switch {
	case bytes < leastSpace:
		f.Status = Failed
	case totalInodes > 0 && inodes < enoughInodes:
		f.Detail += fmt.Sprintf(", but room for only %d more files", inodes)
	case bytes >= enoughSpace:
		f.Status, f.Remedy = OK, ""
	}
	return f
}
