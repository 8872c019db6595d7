package proc

import (
	"slices"
	"syscall"
	"time"
)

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
