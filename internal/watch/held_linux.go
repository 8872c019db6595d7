package watch

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// KeepsTimes reports whether the file system of path moves a file's times at the first write through a
// mapping. A tmpfs does not, if the page was read before.
func KeepsTimes(path string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(path, &stat) != nil || uint32(stat.Type) != unix.TMPFS_MAGIC
}

// AllProcesses lists the processes that this one can see.
func AllProcesses() []int {
	entries, _ := os.ReadDir("/proc") // Without /proc there is none to see.
	var pids []int
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// HeldFiles returns the files that these processes can write to without an event and without moving
// their times: those that they have mapped shared and writable, and unless [KeepsTimes], those that they
// have open for writing. It passes over a process that it may not look into.
func HeldFiles(root string, pids []int) Held {
	var (
		held Held
		top  unix.Stat_t
	)
	if len(pids) == 0 {
		return held
	}
	root, err := filepath.EvalSymlinks(root)
	if err != nil || unix.Stat(root, &top) != nil {
		return held
	}
	keepsTimes := KeepsTimes(root)
	add := func(name string, device, inode uint64) {
		path, inside := strings.CutPrefix(name, root+"/")
		if inside {
			held.Paths = append(held.Paths, path)
		}
		// A file may be held by another of its names. An overlay may show another device than its own.
		if inside || device == top.Dev {
			held.Inodes = append(held.Inodes, inode)
		}
	}
	for _, pid := range pids {
		process := "/proc/" + strconv.Itoa(pid)
		eachMapping(process, add)
		if !keepsTimes {
			eachOpenForWriting(process, add)
		}
	}
	return held
}

func eachMapping(process string, visit func(name string, device, inode uint64)) {
	maps, _ := os.ReadFile(process + "/maps") // It has ended, or is another user's.
	for line := range bytes.Lines(maps) {
		// A line has the addresses, the permissions, the offset, the device, the inode and the name.
		_, rest, _ := bytes.Cut(line, []byte(" "))
		if len(rest) < len("rw-s") || rest[1] != 'w' || rest[3] != 's' {
			continue
		}
		fields := strings.SplitN(strings.TrimSuffix(string(rest), "\n"), " ", 5)
		if len(fields) < 5 {
			continue
		}
		majorText, minorText, _ := strings.Cut(fields[2], ":")
		major, _ := strconv.ParseUint(majorText, 16, 32)
		minor, _ := strconv.ParseUint(minorText, 16, 32)
		inode, _ := strconv.ParseUint(fields[3], 10, 64)
		name := strings.ReplaceAll(strings.TrimLeft(fields[4], " "), `\012`, "\n")
		visit(name, unix.Mkdev(uint32(major), uint32(minor)), inode)
	}
}

func eachOpenForWriting(process string, visit func(name string, device, inode uint64)) {
	entries, _ := os.ReadDir(process + "/fd") // It has ended, or is another user's.
	for _, entry := range entries {
		link := process + "/fd/" + entry.Name()
		// The link's own mode says how the file was opened.
		var st unix.Stat_t
		if unix.Lstat(link, &st) != nil || st.Mode&unix.S_IWUSR == 0 {
			continue
		}
		name, err := os.Readlink(link)
		if err == nil && unix.Stat(link, &st) == nil && st.Mode&unix.S_IFMT == unix.S_IFREG {
			visit(name, st.Dev, st.Ino)
		}
	}
}
