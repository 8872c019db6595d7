package watch

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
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
	names, _ := readNames("/proc") // Without /proc there is none to see.
	var pids []int
	for _, name := range names {
		if name[0] >= '1' && name[0] <= '9' {
			pid, _ := strconv.Atoi(name)
			pids = append(pids, pid)
		}
	}
	return pids
}

// readAll reads a file or folder of /proc. Each scan does that for each process, and [os.ReadFile] would make more
// than twice the system calls.
func readAll(path string, read func(fd int, buffer []byte) (int, error)) ([]byte, error) {
	const step = 8 << 10
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	data := make([]byte, 0, step)
	for {
		data = slices.Grow(data, step/2)
		n, err := read(fd, data[len(data):cap(data)])
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if n <= 0 {
			return data, err
		}
		data = data[:len(data)+n]
	}
}

func readNames(path string) (names []string, err error) {
	entries, err := readAll(path, unix.ReadDirent)
	_, _, names = unix.ParseDirent(entries, -1, nil)
	return names, err
}

// HeldFiles returns the files below root that these processes can write to without an event. Those that they merely
// have open are listed only with withOpen, which costs a system call for each descriptor. Unless [KeepsTimes], such
// files are always listed, and count as mapped.
func HeldFiles(root string, pids []int, withOpen bool) Held {
	if len(pids) == 0 {
		return Held{}
	}
	var top unix.Stat_t
	root, err := filepath.EvalSymlinks(root)
	if err != nil || unix.Stat(root, &top) != nil {
		return Held{}
	}
	f := heldFinder{prefix: root + "/", device: top.Dev, keepsTimes: KeepsTimes(root)}
	for _, pid := range pids {
		process, maps, err := readMappings("/proc/" + strconv.Itoa(pid))
		f.addMappings(maps)
		if len(maps) > 0 && (withOpen || !f.keepsTimes) {
			err = f.addOpen(process)
		}
		// Any other error means that it has ended.
		f.held.Hidden = f.held.Hidden || errors.Is(err, fs.ErrPermission)
	}
	for _, files := range []*Files{&f.held.Mapped, &f.held.Open} {
		slices.Sort(files.Paths)
		slices.Sort(files.Inodes)
		files.Paths, files.Inodes = slices.Compact(files.Paths), slices.Compact(files.Inodes)
	}
	return f.held
}

// readMappings returns a process's list of mappings, and the folder in /proc that had it. That is the folder of
// another thread if the first one has ended.
func readMappings(process string) (folder string, maps []byte, err error) {
	if maps, err = readAll(process+"/maps", unix.Read); len(maps) > 0 || errors.Is(err, fs.ErrPermission) {
		return process, maps, err
	}
	threads, err := readNames(process + "/task")
	for i := 0; len(threads) > 1 && i < len(threads) && len(maps) == 0 && !errors.Is(err, fs.ErrPermission); i++ {
		folder = process + "/task/" + threads[i]
		maps, err = readAll(folder+"/maps", unix.Read)
	}
	return folder, maps, err
}

// A heldFinder is one run of HeldFiles.
type heldFinder struct {
	prefix     string
	device     uint64
	keepsTimes bool
	held       Held
}

func (f *heldFinder) add(mapped bool, name string, device, inode uint64) {
	files := &f.held.Open
	if mapped {
		files = &f.held.Mapped
	}
	path, inside := strings.CutPrefix(name, f.prefix)
	if inside {
		files.Paths = append(files.Paths, path)
	}
	// A file may be held by another of its names. An overlay may show another device than its own.
	if inside || device == f.device {
		files.Inodes = append(files.Inodes, inode)
	}
}

// addMappings adds the shared mappings. One that is not writable counts as open, since mprotect can change that.
func (f *heldFinder) addMappings(maps []byte) {
	for line := range bytes.Lines(maps) {
		// A line has the addresses, the permissions, the offset, the device, the inode and the name.
		_, rest, _ := bytes.Cut(line, []byte(" "))
		if len(rest) < len("rw-s") || rest[3] != 's' {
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
		f.add(rest[1] == 'w', name, unix.Mkdev(uint32(major), uint32(minor)), inode)
	}
}

// addOpen adds the files that a process has open for writing.
func (f *heldFinder) addOpen(process string) error {
	entries, err := readNames(process + "/fd")
	for _, entry := range entries {
		link := process + "/fd/" + entry
		name, _ := os.Readlink(link) // It was closed meanwhile. A pipe or socket has no path either.
		// The link's own mode says how the file was opened.
		var st unix.Stat_t
		if !strings.HasPrefix(name, "/") || unix.Lstat(link, &st) != nil || st.Mode&unix.S_IWUSR == 0 {
			continue
		}
		if unix.Stat(link, &st) == nil && st.Mode&unix.S_IFMT == unix.S_IFREG {
			f.add(!f.keepsTimes, name, st.Dev, st.Ino)
		}
	}
	return err
}
