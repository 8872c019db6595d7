package proc

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/cgroup"
	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/support/text"
)

const (
	// The watchdog checks again before the fastest writer could have used up a disk's free space.
	fastestWrite  = 4 << 30 // bytes a second
	minInterval   = time.Millisecond
	quietInterval = 20 * time.Millisecond // after no change, however little room there is
	maxInterval   = 100 * time.Millisecond

	maxUnreported = 8
)

// A watchdog stops a command before it fills a disk, and enforces the PID limit where the kernel does not. It checks
// only while a process is alive.
type watchdog struct {
	table   *Table
	started chan struct{} // signalled when a command starts
	minFree atomic.Int64  // resources.min_free_disk, or zero

	mu         sync.Mutex
	unreported []string // why processes were stopped whose command had already returned
}

// A job is the live processes of one command, and what they and their reaped children have used.
type job struct {
	command *process // nil if the table has forgotten it
	tasks   []task
	usage
}

// A usage is what the kernel has counted for processes.
type usage struct {
	threads int64
	written int64 // bytes
	faults  int64 // of pages
	cpu     time.Duration
}

// commandStarted is cheap, and never waits.
func (w *watchdog) commandStarted(request wire.ExecRequest) {
	if request.MinFreeDisk != nil {
		w.minFree.Store(*request.MinFreeDisk)
	}
	select {
	case w.started <- struct{}{}:
	default:
	}
}

func (w *watchdog) run() {
	for {
		select {
		case <-w.started:
			w.watch()
		case <-w.table.stopped:
			return
		}
	}
}

// watch returns when no process is left.
func (w *watchdog) watch() {
	disks := findDisks(w.table.options.Root, lookupEnv(w.table.environ, "HOME"))
	counted, interval := time.Now(), minInterval
	for {
		longest := maxInterval
		for _, d := range disks {
			w.checkDisk(d)
			safe := time.Duration(float64(d.free-d.floor) / fastestWrite * float64(time.Second))
			switch {
			case d.inodes || d.reserve == 0:
			case d.changed:
				longest = min(longest, max(safe, minInterval))
			default:
				longest = min(longest, max(safe, min(2*interval, quietInterval)))
			}
		}
		interval = longest
		select {
		case <-time.After(interval):
		case <-w.started:
			interval = 0
		case <-w.table.stopped:
			return
		}
		if time.Since(counted) < maxInterval {
			continue
		}
		if running, _ := w.table.Activity(); running == 0 && !w.table.Busy() {
			return
		}
		w.checkProcesses()
		counted = time.Now()
	}
}

// jobs returns the sandbox's jobs by the id of their session.
func (w *watchdog) jobs() map[int]*job {
	all := w.table.everything().members(listTasks())
	jobs, taken := map[int]*job{}, map[int]bool{}
	add := func(session int, command *process, t task) {
		if taken[t.pid] {
			return
		}
		if jobs[session] == nil {
			jobs[session] = &job{command: command}
		}
		j, used := jobs[session], readUsage(t.pid)
		j.tasks, taken[t.pid] = append(j.tasks, t), true
		j.usage = usage{j.threads + used.threads, j.written + used.written, j.faults + used.faults, j.cpu + used.cpu}
	}
	for _, p := range w.table.all() {
		for _, t := range familyOf(p).members(all) {
			add(p.pid, p, t)
		}
	}
	for _, t := range all {
		add(t.session, nil, t)
	}
	return jobs
}

// stop ends a job. The reason goes into its command's result or, if that command has already returned, into the next
// one's.
func (w *watchdog) stop(j *job, reason string) {
	p := j.command
	if p == nil || poll.Closed(p.done) {
		w.mu.Lock()
		if len(w.unreported) < maxUnreported {
			w.unreported = append(w.unreported, "A process that an earlier command left running was stopped: "+reason)
		}
		w.mu.Unlock()
	}
	if p != nil {
		p.addStopReason("The command was stopped: " + reason)
		p.end(&p.killed)
	}
	family{known: j.tasks}.end()
}

func (w *watchdog) takeUnreported() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	unreported := w.unreported
	w.unreported = nil
	return unreported
}

func (p *process) addStopReason(sentence string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !slices.Contains(p.stopReasons, sentence) {
		p.stopReasons = append(p.stopReasons, sentence)
	}
}

// ownPIDLimit returns the PID limit that the watchdog must enforce. It is zero if there is none, or if a cgroup
// enforces it.
func (t *Table) ownPIDLimit() int64 {
	if t.options.PIDs == 0 {
		return 0
	}
	if held := t.options.Limits.Limits().PIDs; held > 0 && held <= t.options.PIDs {
		return 0
	}
	return t.options.PIDs
}

// checkProcesses stops the largest job if the sandbox is over its PID limit. The kernel enforces the limit on an
// ordinary user's native sandbox, but not on root's or on a pod.
func (w *watchdog) checkProcesses() {
	if system, _ := systemTasks(); system <= w.table.options.PIDs {
		return
	}
	limit := w.table.ownPIDLimit()
	if limit == 0 {
		return
	}
	if !w.table.pausing.TryRLock() {
		return // Nothing forks during a checkpoint's pause, and nothing may be woken.
	}
	defer w.table.pausing.RUnlock()
	// Stop everything first, or a fork bomb would starve the count below and outrun the kills. As PID 1, the guest
	// signals only its own namespace.
	if os.Getpid() == 1 && int64(len(PIDs())) > limit {
		_ = syscall.Kill(-1, syscall.SIGSTOP)
		defer func() { _ = syscall.Kill(-1, syscall.SIGCONT) }()
	}
	jobs := w.jobs()
	if threadsOf(jobs) <= limit {
		return
	}
	var largest *job
	for _, j := range jobs {
		if largest == nil || j.threads > largest.threads {
			largest = j
		}
	}
	if largest != nil {
		w.stop(largest, fmt.Sprintf("the sandbox passed its PID limit of %d processes and threads. Run fewer at once, or raise resources.pids.", limit))
	}
}

// threadsOf counts the guest's own too, as the kernel does.
func threadsOf(jobs map[int]*job) int64 {
	threads := readUsage(os.Getpid()).threads
	for _, j := range jobs {
		threads += j.threads
	}
	return threads
}

// explain names the limit behind a failure for which the kernel keeps no count in the sandbox. A typical message in the
// command's output is not trusted: it only prompts a check of the system.
func (w *watchdog) explain(p *process, result wire.Result) (sentences []string) {
	says := func(phrases ...string) bool {
		return slices.ContainsFunc(phrases, func(phrase string) bool {
			return strings.Contains(result.Stderr, phrase) || strings.Contains(result.Stdout, phrase)
		})
	}
	if says("temporarily unavailable", "EAGAIN", "annot fork", "can't fork", "new thread", "native thread", "OS thread", "pthread_create") {
		// Those that the command started may have ended since.
		_, newest := systemTasks()
		if limit := w.table.ownPIDLimit(); limit > 0 && threadsOf(w.jobs())+max(newest-int64(p.pid), 0) >= limit {
			sentences = append(sentences, cgroup.PIDLimitHit(limit))
		}
	}
	if says("o space left", "ENOSPC") {
		for _, d := range findDisks(w.table.options.Root, lookupEnv(w.table.environ, "HOME")) {
			d.measure(w.minFree.Load())
			if d.free < d.reserve/2 {
				sentences = append(sentences, "The sandbox is out of room: "+d.shortage())
				break
			}
		}
	}
	const sigkill = 128 + int(syscall.SIGKILL)
	unexplained := !result.Running && !result.Killed && !result.TimedOut && len(result.Limits) == 0
	if unexplained && (result.ExitCode == sigkill || says("Killed", "signal: killed", "SIGKILL")) && oomKills() > p.oomKills {
		sentences = append(sentences, "The machine ran out of memory, and a sandbox's processes are the first that the kernel kills; "+
			"use less, or bound the sandbox with resources.memory.")
	}
	return sentences
}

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
		awaited := j.command != nil && j.command.awaited && !poll.Closed(j.command.done)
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
