// Package proc runs the guest's commands and keeps their state.
//
// A command is over when its first process exits, even if others still hold its output. Ending a command
// ends all that it started: a process belongs to it by an inherited tag, by session or by parentage.
// No thread waits for a command, so the table keeps working when the sandbox is at its PID limit.
package proc

import (
	"context"
	"crypto/rand"
	"fmt"
	"math"
	mathrand "math/rand/v2"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"sandbox-mcp/internal/guest/cgroup"
	"sandbox-mcp/internal/guest/output"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/poll"
)

const (
	maxRunning = 1024
	maxEnded   = 100 // commands whose output is kept after they end
	maxNotices = 50  // for one command

	// maxEndedMemory bounds what the ended commands with long output hold together.
	maxEndedMemory = 4 << 20
	longOutput     = 16 << 10
)

// Options configure a [Table].
type Options struct {
	Root   string
	State  string // a folder for long output
	Limits *cgroup.Group
	PIDs   int64 // a bound on processes and threads that the table enforces if no cgroup does; zero is none
	Own    OwnFiles

	// Adopts says that every child of this process is the table's, orphans included.
	Adopts bool
}

// A Table holds the commands of a sandbox.
type Table struct {
	// Around is called before each command, and the function that it returns is called before the command's call
	// returns. Set it before the first call.
	Around func(context.Context, wire.ExecRequest) (after func())

	options Options
	environ []string
	shell   string
	prefix  string // of ids, so that one from an earlier guest is not found
	logs    *output.Store
	null    *os.File
	exits   chan os.Signal
	stopped chan struct{} // closed by Close
	workers sync.WaitGroup

	watchdog  watchdog
	quota     quota
	activity  activityLog
	questions questionRouter
	masker    atomic.Pointer[mask.Masker] // of the latest command, for the arguments of daemons

	// pausing is held while the processes are paused, and shared by those who start one.
	pausing sync.RWMutex

	// spawning is held from a fork until the child is recorded, and while reaping.
	spawning sync.Mutex
	children map[int]*process
	owners   map[string]tag
	count    int
	closed   bool

	mu        sync.Mutex
	processes []*process // oldest first
	lastEnd   time.Time
}

// NewTable returns an empty table. Commands inherit the present environment.
func NewTable(options Options) (*Table, error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	t := &Table{
		Around:   func(context.Context, wire.ExecRequest) func() { return func() {} },
		options:  options,
		environ:  os.Environ(),
		prefix:   "p" + strings.ToLower(rand.Text()[:3]),
		logs:     output.NewStore(options.State),
		null:     null,
		exits:    make(chan os.Signal, 1),
		stopped:  make(chan struct{}),
		children: map[int]*process{},
		owners:   map[string]tag{},
	}
	t.shell = findShell(t.environ)
	t.watchdog.table, t.watchdog.started = t, make(chan struct{}, 1)
	t.activity.table = t
	t.questions.open = map[uint64]context.CancelFunc{}
	t.quota.table, t.quota.started = t, make(chan struct{}, 1)
	t.quota.refuseFallocate = sync.OnceValue(refuseFallocate)
	t.workers.Go(t.watchdog.run)
	t.workers.Go(t.quota.run)
	signal.Notify(t.exits, syscall.SIGCHLD)
	t.workers.Go(func() {
		for {
			select {
			case <-t.exits:
				t.reap()
			case <-t.stopped:
				return
			}
		}
	})
	return t, nil
}

func (t *Table) reap() {
	t.spawning.Lock()
	defer t.spawning.Unlock()
	if t.options.Adopts {
		for t.reapOne(-1) {
		}
		return
	}
	for pid := range t.children {
		t.reapOne(pid)
	}
}

func (t *Table) reapOne(which int) bool {
	var status syscall.WaitStatus
	pid, err := syscall.Wait4(which, &status, syscall.WNOHANG, nil)
	if p := t.children[pid]; p != nil {
		delete(t.children, pid)
		p.status = status
		close(p.exited)
	}
	return err == nil && pid > 0
}

// launch forks a command's first process, and records it.
func (t *Table) launch(p *process, owner string, program program, files [3]*os.File) error {
	t.pausing.RLock()
	defer t.pausing.RUnlock()
	t.spawning.Lock()
	defer t.spawning.Unlock()
	if t.closed {
		return errs.Unavailable.Errorf("the sandbox is stopping; try again")
	}
	if len(t.children) >= maxRunning {
		return errs.LimitExceeded.Errorf("%d commands are running in this sandbox; end some with the process tool", maxRunning)
	}
	if _, ok := t.owners[owner]; !ok {
		t.owners[owner] = tag(mathrand.Uint32()|1<<31) << serialBits
	}
	t.count++
	p.id, p.serial, p.owner = fmt.Sprintf("%s%d", t.prefix, t.count), t.count, owner
	p.tag = t.owners[owner] | tag(t.count)&serialMask
	size := t.quota.largestFile()
	if size == 0 {
		// A limit that is set after the fork comes late, and what each command wrote until then would add up.
		program = program.withoutWrites(t.shell)
	}
	var err error
	if p.pid, p.tagged, err = program.fork(files, p.tty, p.tag); err != nil {
		return err
	}
	if size != math.MaxUint64 {
		limitFileSize(p.pid, size)
	}
	t.children[p.pid] = p
	t.workers.Add(1) // Under the lock, so that Close waits for it.
	t.mu.Lock()
	defer t.mu.Unlock()
	t.processes = append(t.processes, p)
	return nil
}

func (t *Table) all() []*process {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.processes)
}

func (t *Table) find(id string) (*process, error) {
	for _, p := range t.all() {
		if p.id == id {
			return p, nil
		}
	}
	if t.isDaemonID(id) {
		return nil, errs.InvalidArgument.Errorf("%q is the id of a daemon, which can only be killed; its output goes to the command that started it, or where that sent it", id)
	}
	return nil, errs.NotFound.Errorf("no process %q in this sandbox; the process tool's list action shows those that are kept", id)
}

func (t *Table) forget(p *process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.processes = slices.DeleteFunc(t.processes, func(other *process) bool { return other == p })
	p.log.Close()
}

// trim forgets the oldest ended commands while there are too many, or their output takes too much room.
func (t *Table) trim() {
	ended := slices.DeleteFunc(t.all(), func(p *process) bool { return !p.finished() })
	slices.SortStableFunc(ended, func(a, b *process) int { return a.ended.Compare(b.ended) })
	held := 0
	for _, p := range ended {
		held += p.log.InMemory()
	}
	for i, p := range ended {
		size := p.log.InMemory()
		if len(ended)-i > maxEnded || (t.logs.NearlyFull() && p.log.OnDisk()) || (held > maxEndedMemory && size > longOutput) {
			held -= size
			t.forget(p)
		}
	}
}

// Activity returns the number of running commands, and when the last one ended.
func (t *Table) Activity() (running int, lastEnd time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range t.processes {
		if !poll.Closed(p.done) {
			running++
		}
	}
	return running, t.lastEnd
}

// Count returns the number of live processes that commands started.
func (t *Table) Count() int {
	if t.options.Adopts && !hasChildren() {
		return 0
	}
	return countAlive(t.everything().members(listTasks()))
}

// Busy reports whether a process that a command started is alive.
func (t *Table) Busy() bool {
	if t.options.Adopts {
		return hasChildren()
	}
	return t.Count() > 0
}

// everything selects the processes of every command, and nothing else: there may be no PID namespace.
func (t *Table) everything() family {
	t.spawning.Lock()
	defer t.spawning.Unlock()
	f := familyOf(t.all()...)
	f.adopted = t.options.Adopts
	for _, owner := range t.owners {
		f.owners = append(f.owners, owner)
	}
	return f
}

// Stop ends every command with its descendants, and refuses new ones. It can be repeated.
func (t *Table) Stop() {
	t.spawning.Lock()
	t.closed = true
	t.spawning.Unlock()
	if !t.options.Adopts || hasChildren() {
		t.everything().end()
	}
}

// Close stops the table and releases all that it holds.
func (t *Table) Close() {
	t.Stop()
	t.reap()
	signal.Stop(t.exits)
	close(t.stopped)
	t.workers.Wait()
	for _, p := range t.all() {
		t.forget(p)
	}
	_ = t.null.Close()
}

func (t *Table) postNotice(notice wire.Notice) {
	for _, p := range t.all() {
		p.mu.Lock()
		if !p.finished() && len(p.notices) < maxNotices && !slices.Contains(p.notices, notice) {
			p.notices = append(p.notices, notice)
		}
		p.mu.Unlock()
	}
}

// An activityLog records when processes ran with no call waiting for them. The host uses it to tell a call's changes
// from those of background processes.
type activityLog struct {
	table *Table

	mu         sync.Mutex
	waiting    int      // calls, each for the command that it started
	busy       bool     // processes were alive at the last update
	background int64    // see [wire.Activity]
	overdue    []string // commands that took longer than their calls would wait
	lateEnd    int64    // when the last of those ended by itself
}

// begin reports whether other commands' processes are running, or were until after the last call.
func (a *activityLog) begin() (beside bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	beside = a.waiting > 0 || a.busy
	a.update()
	a.waiting++
	return beside || a.busy
}

// refresh is for a call that may have seen the end of the last process, so that the next command counts as alone.
func (a *activityLog) refresh() {
	a.table.reap() // A process that was just killed counts as alive until then.
	a.mu.Lock()
	defer a.mu.Unlock()
	a.update()
}

func (a *activityLog) end() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.waiting--
	a.update()
}

// addOverdue records a command that is still running when its call returns.
func (a *activityLog) addOverdue(id string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.overdue = append(a.overdue, id)
}

// update brings the log up to date. Processes start only during a call, so none is missed between two updates.
func (a *activityLog) update() {
	wasBusy := a.busy
	if a.waiting == 0 {
		a.busy = a.table.Busy()
	}
	// What was alive at the last update may have run until just now.
	if wasBusy || a.busy {
		a.background = time.Now().UnixNano()
	}
	a.overdue = slices.DeleteFunc(a.overdue, func(id string) bool {
		p, err := a.table.find(id)
		if err != nil {
			return true
		}
		state := a.table.state(p)
		if !state.Running && !state.Killed {
			a.lateEnd = max(a.lateEnd, p.ended.UnixNano())
		}
		return !state.Running
	})
}

// Report says what has run with no call waiting for it.
func (t *Table) Report() wire.Activity {
	a := &t.activity
	a.mu.Lock()
	defer a.mu.Unlock()
	a.update()
	report := wire.Activity{Now: time.Now().UnixNano(), Background: a.background, Foreground: a.lateEnd}
	if a.waiting > 0 {
		report.Foreground = report.Now
	}
	for _, p := range t.all() {
		if !poll.Closed(p.done) && len(report.Commands) < wire.MaxActiveCommands {
			report.Commands = append(report.Commands, p.title)
		}
	}
	return report
}
