package proc

import (
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/support/poll"
)

// A tag marks the processes of one command. It is stored as their soft RLIMIT_LOCKS, which Linux does not enforce but
// passes on through fork, exec and setsid. The high bits are random for each owner, and the low bits count the
// commands.
type tag uint64

const (
	serialBits     = 30
	serialMask tag = 1<<serialBits - 1

	killTimeout = 5 * time.Second
)

// A task is one process of the operating system. A command may have many.
type task struct {
	pid, parent, session int
	born                 int64 // the start time, which tells it from a later process with the same id
	tag                  tag
	zombie               bool
}

func (t task) identity() task { return task{pid: t.pid, born: t.born} }

// A family selects processes. It also takes in their children, and whatever shares a session with them.
type family struct {
	leaders  []int // not yet reaped, so their ids cannot have been reused
	sessions []int // of leaders that have gone, where there are no tags
	tags     []tag
	owners   []tag
	adopted  bool   // every child of this process
	known    []task // earlier members, which may have lost the parent that made them members

	onlyDescendants bool // sharing a session with a member is not enough
}

func familyOf(processes ...*process) family {
	var f family
	for _, p := range processes {
		switch {
		case !poll.Closed(p.exited):
			f.leaders = append(f.leaders, p.pid)
		case !p.tagged && !p.finished():
			f.sessions = append(f.sessions, p.pid)
		}
		f.tags = append(f.tags, p.tag)
	}
	return f
}

func (f family) members(tasks []task) []task {
	self := os.Getpid()
	ownSession, _ := unix.Getsid(0)
	parents, sessions := map[int]bool{self: f.adopted}, map[int]bool{}
	for _, session := range f.leaders {
		sessions[session] = true
	}
	for _, session := range f.sessions {
		// The leader has ended, so a live process with its id is unrelated.
		sessions[session] = !slices.ContainsFunc(tasks, func(t task) bool { return t.pid == session && !t.zombie })
	}
	known := map[task]bool{}
	for _, t := range f.known {
		known[t.identity()] = true
	}
	var members []task
	for grew := true; grew; {
		grew = false
		for _, t := range tasks {
			tagged := slices.Contains(f.tags, t.tag) || slices.Contains(f.owners, t.tag&^serialMask)
			if t.pid == self || parents[t.pid] || (!tagged && !known[t.identity()] && !parents[t.parent] && !sessions[t.session]) {
				continue
			}
			members, parents[t.pid], grew = append(members, t), true, true
			sessions[t.session] = !f.onlyDescendants && t.session != ownSession && t.session > 1
		}
	}
	return members
}

func countAlive(tasks []task) int {
	alive := 0
	for _, t := range tasks {
		if !t.zombie {
			alive++
		}
	}
	return alive
}

// end kills the family, and looks again until none is left, since members may fork meanwhile.
func (f family) end() {
	deadline := time.Now().Add(killTimeout)
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		members := f.members(listTasks())
		// A whole group at once, so that no shell sees its child die and goes on to the next command.
		for _, leader := range f.leaders {
			_ = syscall.Kill(-leader, syscall.SIGKILL)
		}
		for _, t := range members {
			_ = syscall.Kill(t.pid, syscall.SIGKILL) // A zombie may still have threads.
		}
		if countAlive(members) == 0 || time.Now().After(deadline) {
			return
		}
		f.leaders, f.sessions, f.known = nil, slices.Concat(f.sessions, f.leaders), members
		time.Sleep(pause)
	}
}

// pauseTimeout is how long a pause waits for processes that are deep in a system call.
const pauseTimeout = 5 * time.Second

// Started returns how many commands were ever started.
func (t *Table) Started() int {
	t.spawning.Lock()
	defer t.spawning.Unlock()
	return t.count
}

// PIDs lists the processes that commands started.
func (t *Table) PIDs() []int {
	var pids []int
	for _, member := range t.everything().members(listTasks()) {
		pids = append(pids, member.pid)
	}
	return pids
}

// Pause stops the processes that commands started, and holds back new commands, until resume is called.
// It leaves alone those that are stopped already or under a debugger.
//
// A parent is stopped before its children and resumed after them. So a shell never sees that its job has stopped, and a
// parent that waits in vfork is not left waiting.
func (t *Table) Pause() (resume func()) {
	t.pausing.Lock()
	var (
		stopped  []int
		handled  = map[task]bool{}
		deadline = time.Now().Add(pauseTimeout)
	)
	// Until it has stopped, any of them may fork.
	for time.Now().Before(deadline) {
		left := slices.DeleteFunc(t.everything().members(listTasks()), func(m task) bool { return handled[m.identity()] })
		if len(left) == 0 {
			break
		}
		for len(left) > 0 {
			var roots []task
			roots, left = splitRoots(left)
			first := len(stopped)
			for _, m := range roots {
				handled[m.identity()] = true
				if mayRun(m.pid) && syscall.Kill(m.pid, syscall.SIGSTOP) == nil {
					stopped = append(stopped, m.pid)
				}
			}
			awaitStop(stopped[first:], deadline)
		}
	}
	return func() {
		for _, pid := range slices.Backward(stopped) {
			_ = syscall.Kill(pid, syscall.SIGCONT) // It may have been killed meanwhile.
		}
		t.pausing.Unlock()
	}
}

// splitRoots splits off the tasks whose parent is not among them.
func splitRoots(tasks []task) (roots, rest []task) {
	among := make(map[int]bool, len(tasks))
	for _, t := range tasks {
		among[t.pid] = true
	}
	for _, t := range tasks {
		if among[t.parent] {
			rest = append(rest, t)
		} else {
			roots = append(roots, t)
		}
	}
	if len(roots) == 0 { // Ids were reused while they were listed.
		return rest, nil
	}
	return roots, rest
}

// awaitStop polls, since only a parent is told when a process stops.
func awaitStop(pids []int, deadline time.Time) {
	for _, pid := range pids {
		for wait := 50 * time.Microsecond; mayRun(pid) && time.Now().Before(deadline); wait = min(2*wait, 10*time.Millisecond) {
			time.Sleep(wait)
		}
	}
}
