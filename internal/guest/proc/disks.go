package proc

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/support/text"
)

const (
	// By default a fifth of a disk stays free, or this much if that is less.
	maxReserve      = 1 << 30
	maxInodeReserve = 10_000
	reserveShare    = 5

	sharedMemory = "/dev/shm"
	readOnlyFlag = 1 // ST_RDONLY and MNT_RDONLY

	// An idle process has fewer page faults than this, and uses less than this share of a processor.
	idleFaults = 100
	idleShare  = 4
)

// A disk is the room on a file system that commands can write to, in bytes or in inodes.
type disk struct {
	path   string
	inodes bool

	free, reserve int64
	changed       bool // since the look before

	// A command is stopped when the room falls below floor. That is the reserve, or three quarters of what
	// was free at the mark if that is less, so that commands still run on a disk that is nearly full.
	floor  int64
	mark   int64
	marked time.Time
	before map[int]*job // at the mark; nil while there is plenty of room
}

// findDisks measures nothing yet. All that jobs use from now on counts as used after the mark.
func findDisks(root, home string) (disks []*disk) {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	var seen []unix.Stat_t
	// In a container, / is writable too.
	for _, path := range []string{root, home, "/tmp", sharedMemory, "/"} {
		var file unix.Stat_t
		var system unix.Statfs_t
		if unix.Stat(path, &file) != nil || slices.ContainsFunc(seen, func(other unix.Stat_t) bool { return other.Dev == file.Dev }) ||
			unix.Statfs(path, &system) != nil || system.Flags&readOnlyFlag != 0 {
			continue
		}
		seen = append(seen, file)
		disks = append(disks, &disk{path: path, before: map[int]*job{}}, &disk{path: path, inodes: true, before: map[int]*job{}})
	}
	return disks
}

// measure leaves a reserve of zero where the file system gives no size.
func (d *disk) measure(minFree int64) {
	var system unix.Statfs_t
	var err error
	threads.Quick.Do(func() { err = unix.Statfs(d.path, &system) })
	if err != nil {
		return
	}
	unit := uint64(system.Bsize)
	free, reserve := int64(system.Bavail*unit), int64(min(system.Blocks*unit/reserveShare, maxReserve))
	if d.inodes {
		free, reserve = int64(min(system.Ffree, 1<<40)), int64(min(system.Files/reserveShare, maxInodeReserve))
	} else if reserve > 0 && d.path != sharedMemory {
		reserve = cmp.Or(minFree, reserve)
	}
	d.free, d.reserve, d.changed = free, reserve, free != d.free
}

func (d *disk) setMark(jobs map[int]*job) {
	d.mark, d.floor, d.before = d.free, min(d.reserve, d.free-d.free/4), jobs
	d.marked = time.Now()
}

func (d *disk) shortage() string {
	switch {
	case d.inodes:
		return fmt.Sprintf("the disk that holds %s has room for only %d more files. Delete some.", d.path, d.free)
	case d.path == sharedMemory:
		return fmt.Sprintf("%s, which is kept in memory, has only %s free. Delete files there, or use /tmp.", d.path, text.Size(d.free))
	}
	return fmt.Sprintf("the disk that holds %s has only %s free, and the limit resources.min_free_disk keeps %s. "+
		"Delete what the sandbox no longer needs, or lower that setting.", d.path, text.Size(d.free), text.Size(d.reserve))
}

func (w *watchdog) checkDisk(d *disk) {
	first, reserve := d.reserve == 0, d.reserve
	d.measure(w.minFree.Load())
	switch {
	case d.free >= 2*d.reserve:
		// The mark of the first look costs nothing, and serves a writer that is quicker than the second.
		if d.setMark(d.before); !first {
			d.before = nil
		}
	case first:
		d.setMark(d.before)
	case d.before == nil || d.free > d.mark+d.mark/4 || d.reserve != reserve:
		d.setMark(w.jobs())
	case d.free < d.floor:
		jobs := w.jobs()
		for _, j := range d.culprits(jobs) {
			w.stop(j, d.shortage())
		}
		d.measure(w.minFree.Load())
		d.setMark(jobs)
	}
}

// culprits returns the jobs that took the room which has gone since the mark. Another program of the
// machine may have taken it, and then there are none.
func (d *disk) culprits(jobs map[int]*job) (writers []*job) {
	gone := d.mark - d.free
	var written int64
	var most time.Duration
	var busiest *job
	for session, j := range jobs {
		before := cmp.Or(d.before[session], &job{})
		if wrote := j.written - before.written; wrote > gone/16 {
			writers, written = append(writers, j), written+wrote
		}
		// A server in the background must not pay for what a checkpoint or another program took.
		cpu := j.cpu - before.cpu
		awaited := j.command != nil && j.command.awaited && !isClosed(j.command.done)
		suspect := awaited && j.faults-before.faults > idleFaults || cpu > max(time.Since(d.marked)/idleShare, quietPause)
		if suspect && cpu >= most {
			busiest, most = j, cpu
		}
	}
	switch {
	case written >= gone/2 && !d.inodes:
		return writers
	case d.free < d.reserve/2 && busiest != nil:
		// The kernel counts no bytes for fallocate, for mapped memory, or for empty files.
		return []*job{busiest}
	}
	return nil
}
