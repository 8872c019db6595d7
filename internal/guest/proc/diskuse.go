package proc

import (
	"os"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/threads"
)

const (
	statBlock    = 512
	namesPerRead = 256
)

// OwnFiles says where a sandbox's files are. The zero value stands for the workspace, the home folder and /tmp.
type OwnFiles struct {
	Folder string    // holds them all
	Since  time.Time // what has not changed since then belongs to an image
}

// A diskCounter adds up files. It counts each once, however many names or mounts lead to it.
type diskCounter struct {
	since time.Time
	seen  map[[2]uint64]bool
	room
}

// diskUse returns what the sandbox's files take. It passes over what it may not read.
func (t *Table) diskUse() room {
	own := t.options.Own
	folders := []string{own.Folder}
	if own.Folder == "" {
		folders = []string{t.options.Root, lookupEnv(t.environ, "HOME"), "/tmp", "/var/tmp"}
	}
	tasks := t.everything().members(listTasks())
	threads.Disk.Enter()
	defer threads.Disk.Leave()
	c := diskCounter{since: own.Since, seen: map[[2]uint64]bool{}}
	for _, folder := range folders {
		var stat unix.Stat_t
		if unix.Stat(folder, &stat) == nil && c.add(&stat) {
			c.addFolder(unix.AT_FDCWD, folder+"/.")
		}
	}
	// A deleted file keeps its room while it is open.
	for _, task := range tasks {
		for _, path := range openFiles(task.pid) {
			var stat unix.Stat_t
			if unix.Stat(path, &stat) == nil && stat.Nlink == 0 && stat.Mode&unix.S_IFMT == unix.S_IFREG {
				c.add(&stat)
			}
		}
	}
	return c.room
}

// add counts a file or folder, and reports whether it is new.
func (c *diskCounter) add(stat *unix.Stat_t) bool {
	if stat.Nlink != 1 || stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		id := [2]uint64{uint64(stat.Dev), stat.Ino} //nolint:unconvert // Its type differs by system.
		if c.seen[id] {
			return false
		}
		c.seen[id] = true
	}
	if !time.Unix(stat.Ctim.Unix()).Before(c.since) {
		c.room = c.plus(room{stat.Blocks * statBlock, 1})
	}
	return true
}

func (c *diskCounter) addFolder(parent int, name string) {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	folder := os.NewFile(uintptr(fd), name)
	defer folder.Close()
	// This leaves out read-only mounts, and those without a size, such as /proc.
	var system unix.Statfs_t
	if unix.Fstatfs(fd, &system) != nil || system.Flags&readOnlyFlag != 0 || system.Blocks == 0 {
		return
	}
	for {
		threads.Disk.Yield()
		names, err := folder.Readdirnames(namesPerRead)
		for _, name := range names {
			var stat unix.Stat_t
			if unix.Fstatat(fd, name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && c.add(&stat) && stat.Mode&unix.S_IFMT == unix.S_IFDIR {
				c.addFolder(fd, name)
			}
		}
		if err != nil {
			return
		}
	}
}
