package proc

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	// Another program may free as much as a command writes. So the files are also counted at intervals, which are this
	// many times as long as a count takes.
	recountFactor = 100
	minRecount    = 5 * time.Second

	// A full sandbox that grows by this much has its processes stopped.
	slackBytes = 1 << 20
	slackFiles = 1000

	// outputShare is the part of the disk limit that the stored output of commands may take beside it.
	outputShare = 8
	// Memory is short when less than this part of the machine's is available.
	shortShare = 10
)

// A quota enforces a [wire.Quota].
//
// No provider can give a sandbox a disk of its own, so the guest counts the files. That takes time, and is done only
// when the disk has lost as much room as the sandbox had left. While the sandbox is full, the kernel lets none of its
// processes write to a file. They can still read, print and delete, and the guest deletes nothing.
type quota struct {
	table   *Table
	limits  atomic.Pointer[wire.Quota] // nil is none
	held    atomic.Bool                // a cgroup enforces the limit on memory
	full    atomic.Bool
	freedAt atomic.Pointer[time.Time] // when it last ceased to be full
	started chan struct{}             // signalled when a command starts

	refuseFallocate func() error

	counting sync.Mutex // held while the files are counted; it guards the next field
	whenFull room       // the least that was used since the sandbox became full

	mu          sync.Mutex
	used, limit room // as of the last count
	free        room // on the disk, at the last look
	lost        room // by the disk since the last count, to anyone
	changed     bool // the disk has, since the last count
	countedAt   time.Time
	countTook   time.Duration
}

// room is an amount of a disk.
type room struct{ bytes, files int64 }

func (r room) plus(other room) room    { return room{r.bytes + other.bytes, r.files + other.files} }
func (r room) exceeds(other room) bool { return r.bytes > other.bytes || r.files > other.files }

func (q *quota) set(_ context.Context, limits wire.Quota) (wire.None, error) {
	if old := q.limits.Swap(&limits); old != nil && *old == limits {
		return wire.None{}, nil
	}
	held := q.table.options.Limits.Limits().Memory
	q.held.Store(held > 0 && held <= limits.Memory)
	if limits.Disk > 0 {
		_ = q.refuseFallocate() // QuotaNotes tells of a failure.
	}
	q.count()
	q.wake()
	return wire.None{}, nil
}

func (q *quota) wake() {
	select {
	case q.started <- struct{}{}:
	default:
	}
}

// run checks the limits while any process is alive.
func (q *quota) run() {
	for q.table.await(q.started) {
		for counted := time.Now(); q.limits.Load() != nil; {
			select {
			case <-time.After(q.checkDisk()):
			case <-q.table.stopped:
				return
			}
			if time.Since(counted) < maxInterval {
				continue
			}
			if running, _ := q.table.Activity(); running == 0 && !q.table.Busy() {
				break
			}
			q.checkMemory()
			if q.full.Load() {
				q.limitFiles() // A process that was being forked may have been missed.
			}
			counted = time.Now()
		}
	}
}

// checkDisk counts the files if that is due, and returns how long the next check may wait.
func (q *quota) checkDisk() time.Duration {
	if q.limits.Load().Disk == 0 {
		return maxInterval
	}
	mayBeFull := q.mayExceed(0)
	q.mu.Lock()
	age, took, changed, left := time.Since(q.countedAt), q.countTook, q.changed, q.limit.bytes-q.used.bytes-q.lost.bytes
	q.mu.Unlock()
	if mayBeFull && changed && age > 2*took || age > max(minRecount, recountFactor*took) {
		q.count()
	}
	shortest := quietInterval
	if changed && !q.full.Load() {
		shortest = minInterval
	}
	return min(max(time.Duration(float64(left)/fastestWrite*float64(time.Second)), shortest), maxInterval)
}

// mayExceed reports whether that many more bytes may take the sandbox past its limit. It is quick.
func (q *quota) mayExceed(bytes int64) bool {
	if limits := q.limits.Load(); limits == nil || limits.Disk == 0 {
		return false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	_, free := q.diskSize()
	q.lost = q.lost.plus(room{max(q.free.bytes-free.bytes, 0), max(q.free.files-free.files, 0)})
	q.changed, q.free = q.changed || free != q.free, free
	return q.used.plus(q.lost).plus(room{bytes: bytes}).exceeds(q.limit)
}

// refresh makes sure that q.full is right.
func (q *quota) refresh() {
	if q.mayExceed(0) || q.full.Load() {
		q.count()
	}
}

// diskSize gives zeros where the file system has no size.
func (q *quota) diskSize() (total, free room) {
	var system unix.Statfs_t
	threads.Quick.Do(func() { _ = unix.Statfs(q.table.options.Root, &system) })
	unit := uint64(system.Bsize)
	return room{int64(system.Blocks * unit), int64(min(system.Files, 1<<40))}, room{int64(system.Bavail * unit), int64(min(system.Ffree, 1<<40))}
}

// count measures the sandbox's files, and stops or allows writes accordingly.
func (q *quota) count() {
	q.counting.Lock()
	defer q.counting.Unlock()
	used, limit := q.measure()
	full := used.exceeds(limit)
	switch wasFull := q.full.Swap(full); {
	case full && !wasFull:
		q.limitFiles()
		q.whenFull, _ = q.measure()
	case !full && wasFull:
		q.limitFiles()
		q.freedAt.Store(new(time.Now()))
	case full && used.exceeds(q.whenFull.plus(room{slackBytes, slackFiles})):
		// The kernel does not stop empty files, or writes to mapped ones.
		for _, j := range q.table.watchdog.jobs() {
			q.table.watchdog.stop(j, "the sandbox's files kept growing past its disk limit.")
		}
		q.whenFull = used
	case full:
		q.whenFull = room{min(q.whenFull.bytes, used.bytes), min(q.whenFull.files, used.files)}
	}
}

func (q *quota) measure() (used, limit room) {
	limits, began := q.limits.Load(), time.Now()
	limit = room{math.MaxInt64, math.MaxInt64}
	// What is written during the count may be missed by it, and so must count as lost afterwards.
	total, free := q.diskSize()
	if limits.Disk > 0 {
		used, limit.bytes = q.table.diskUse(), limits.Disk
	}
	if limits.Disk > 0 && limits.Sandboxes > 0 && total.bytes > 0 {
		limit.bytes = min(limit.bytes, (used.bytes+free.bytes)/2)
		if limits.ShareDisk {
			limit.bytes = min(limit.bytes, total.bytes/(2*limits.Sandboxes))
		}
		if limits.ShareDisk && total.files > 0 {
			limit.files = total.files / (2 * limits.Sandboxes)
		}
	}
	q.table.logs.Limit(limit.bytes / outputShare)
	q.mu.Lock()
	defer q.mu.Unlock()
	q.used, q.limit, q.free, q.lost, q.changed = used, limit, free, room{}, false
	q.countedAt, q.countTook = time.Now(), time.Since(began)
	return used, limit
}

// largestFile returns the size at which the kernel is to stop a file. That holds one runaway file even on a machine
// that is too busy for the checks. It is a little past the limit, so that the sandbox is then found to be full.
func (q *quota) largestFile() uint64 {
	if q.full.Load() {
		return 0
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.countedAt.IsZero() || q.limit.bytes == math.MaxInt64 {
		return math.MaxUint64
	}
	return uint64(q.limit.bytes) + slackBytes
}

func (q *quota) limitFiles() {
	size := q.largestFile()
	for _, t := range q.table.everything().members(listTasks()) {
		limitFileSize(t.pid, size)
	}
}

// describe says how much of its limit the sandbox uses.
func (q *quota) describe() string {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.used.files > q.limit.files {
		return fmt.Sprintf("has %d files, and may have %d", q.used.files, q.limit.files)
	}
	return fmt.Sprintf("holds %s, and may hold %s", text.Size(q.used.bytes), text.Size(q.limit.bytes))
}

const diskRemedy = "Delete files in the workspace, the home folder (~/.cache too) or /tmp with rm, in a command of its own; du shows the largest."

// sentences tell the caller of a command that the sandbox is full, or has been since the command started.
func (q *quota) sentences(started time.Time) []string {
	if q.full.Load() {
		return []string{fmt.Sprintf("The sandbox is past its disk limit (resources.disk): it %s. Nothing was deleted, but writes to files fail until there is room. %s",
			q.describe(), diskRemedy)}
	}
	if freed := q.freedAt.Load(); freed != nil && freed.After(started) {
		return []string{fmt.Sprintf("The sandbox was past its disk limit (resources.disk) while the command ran, so writes may have failed. It now %s.", q.describe())}
	}
	return nil
}

// AdmitWrite refuses a write by the guest itself that adds more bytes than the sandbox has room for. The caller must
// hold no slot of [threads.Disk].
func (t *Table) AdmitWrite(bytes int64) error {
	q := &t.quota
	if bytes <= 0 || !q.mayExceed(bytes) {
		return nil
	}
	q.count()
	q.mu.Lock()
	fits := !q.used.plus(room{bytes: bytes}).exceeds(q.limit)
	q.mu.Unlock()
	if fits {
		return nil
	}
	return errs.LimitExceeded.Errorf("nothing was written, since the sandbox has no room within its disk limit (resources.disk): it %s. %s", q.describe(), diskRemedy)
}

// Quota returns the limits that were set last.
func (t *Table) Quota() wire.Quota { return *cmp.Or(t.quota.limits.Load(), &wire.Quota{}) }

// QuotaNotes describe the limits that the guest enforces, for [wire.GuestInfo].
func (t *Table) QuotaNotes() (notes []string) {
	q := &t.quota
	limits := q.limits.Load()
	if limits == nil {
		return nil
	}
	if limits.Memory > 0 && !q.held.Load() {
		notes = append(notes, fmt.Sprintf("No cgroup limits it, so the sandbox checks its memory ten times a second, and stops its largest command above %s.", text.Size(limits.Memory)))
	}
	if limits.Disk > 0 {
		notes = append(notes, fmt.Sprintf("At the last count of its files, the sandbox %s.", q.describe()))
		if err := q.refuseFallocate(); err != nil {
			notes = append(notes, fmt.Sprintf("One call of fallocate can pass that limit by any amount (%v).", err))
		}
	}
	return notes
}

// checkMemory stops the largest job if the sandbox is over a limit that no cgroup enforces.
func (q *quota) checkMemory() {
	limits := q.limits.Load()
	limit, reason := limits.Memory, "the sandbox passed its memory limit of %s (resources.memory). Use less, run fewer commands at once, or delete files in /dev/shm."
	if q.held.Load() {
		limit = 0
	}
	if total, available := machineMemory(); limits.Sandboxes > 0 && available < total/shortShare {
		if share := total / (2 * limits.Sandboxes); share < limits.Memory {
			limit, reason = share, "the machine is short of memory, and the sandbox used more than its share of %s. Use less, or try again later."
		}
	}
	if limit == 0 {
		return
	}
	jobs := q.table.watchdog.jobs()
	// The quick figure counts a shared page once for each process, so the exact one has the last word.
	if used, _ := q.memoryOf(jobs, false); used <= limit {
		return
	}
	if used, largest := q.memoryOf(jobs, true); used > limit && largest != nil {
		q.table.watchdog.stop(largest, fmt.Sprintf(reason, text.Size(limit)))
	}
}

// memoryOf returns the memory that the kernel cannot take back from some jobs and /dev/shm, and the job with most.
func (q *quota) memoryOf(jobs map[int]*job, exact bool) (bytes int64, largest *job) {
	var shared, most int64
	for _, j := range jobs {
		var own int64
		for _, t := range j.tasks {
			private, mapped := readMemory(t.pid, exact)
			bytes, shared, own = bytes+private, shared+mapped, own+private+mapped
		}
		if own > most {
			largest, most = j, own
		}
	}
	var system unix.Statfs_t
	if q.table.options.Adopts { // A guest that shares its process sees the machine's own.
		threads.Quick.Do(func() { _ = unix.Statfs(sharedMemory, &system) }) // There may be no such folder.
	}
	return bytes + max(shared, int64((system.Blocks-system.Bfree)*uint64(system.Bsize))), largest
}
