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
	changed       bool // since the previous check

	// A command is stopped when the free room falls below floor. That is the reserve or, if less, three quarters of
	// what was free at the baseline, so that commands still run on a disk that is nearly full. The baseline is the
	// measurement with which later ones are compared.
	floor      int64
	baseline   int64
	baselineAt time.Time
	before     map[int]*job // the jobs at the baseline; nil while there is plenty of room
}

// findDisks lists the file systems that commands can write to, without measuring them. Their baselines have no jobs, so
// all that a job has used counts against it.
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

func (d *disk) setBaseline(jobs map[int]*job) {
	d.baseline, d.floor, d.before = d.free, min(d.reserve, d.free-d.free/4), jobs
	d.baselineAt = time.Now()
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
		// The first check keeps its empty list of jobs, in case a writer fills the disk before the second.
		d.setBaseline(d.before)
		if !first {
			d.before = nil
		}
	case first:
		d.setBaseline(d.before)
	case d.before == nil || d.free > d.baseline+d.baseline/4 || d.reserve != reserve:
		d.setBaseline(w.jobs())
	case d.free < d.floor:
		jobs := w.jobs()
		for _, j := range d.responsibleJobs(jobs) {
			w.stop(j, d.shortage())
		}
		d.measure(w.minFree.Load())
		d.setBaseline(jobs)
	}
}

// responsibleJobs returns the jobs that used up the room that has gone since the baseline. There are none if another
// program of the machine used it.
func (d *disk) responsibleJobs(jobs map[int]*job) (writers []*job) {
	gone := d.baseline - d.free
	var written int64
	var most time.Duration
	var busiest *job
	for session, j := range jobs {
		before := cmp.Or(d.before[session], &job{})
		if wrote := j.written - before.written; wrote > gone/16 {
			writers, written = append(writers, j), written+wrote
		}
		// Do not blame an idle background server for what a checkpoint or another program wrote.
		cpu := j.cpu - before.cpu
		awaited := j.command != nil && j.command.awaited && !isClosed(j.command.done)
		suspect := awaited && j.faults-before.faults > idleFaults || cpu > max(time.Since(d.baselineAt)/idleShare, quietInterval)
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
