package proc

import (
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/support/text"
)

// A daemon is a process that has outlived the command that started it, as after &, nohup, setsid or a double fork. It
// stands for its descendants too. The table keeps nothing about daemons, and looks for them only when it is asked.

// maxDaemons is how many a list shows.
const maxDaemons = 100

func (t *Table) daemons() []task {
	tasks := listTasks() // This comes first, so that a command that starts meanwhile is not taken for a daemon.
	running := slices.DeleteFunc(t.all(), func(p *process) bool { return poll.Closed(p.done) })
	left := t.everything().members(tasks)
	ofRunning := map[int]bool{}
	for _, member := range familyOf(running...).members(tasks) {
		ofRunning[member.pid] = true
	}
	roots, _ := splitRoots(slices.DeleteFunc(left, func(m task) bool { return m.zombie || ofRunning[m.pid] }))
	slices.SortFunc(roots, func(a, b task) int { return a.pid - b.pid })
	return roots
}

func (t *Table) daemonID(pid int) string { return t.prefix + "d" + strconv.Itoa(pid) }

func (t *Table) isDaemonID(id string) bool { return strings.HasPrefix(id, t.prefix+"d") }

func (t *Table) listDaemons() (list []wire.ProcessInfo) {
	daemons := t.daemons()
	for _, daemon := range daemons[:min(len(daemons), maxDaemons)] {
		argv, age := describeTask(daemon)
		list = append(list, wire.ProcessInfo{
			Process: t.daemonID(daemon.pid), Command: text.Shorten(t.masker.Load().Mask(strings.Join(argv, " ")), maxTitle),
			Running: true, Daemon: true, Started: time.Now().Add(-age), Duration: age,
		})
	}
	return list
}

// killDaemon spares the other daemons of the same command, although they share its session.
func (t *Table) killDaemon(id string) (wire.Result, error) {
	daemons := t.daemons()
	i := slices.IndexFunc(daemons, func(daemon task) bool { return t.daemonID(daemon.pid) == id })
	if i < 0 {
		return wire.Result{}, errs.NotFound.Errorf("no daemon %q is running in this sandbox; the process tool's list action shows those that are", id)
	}
	family{known: daemons[i : i+1], onlyDescendants: true}.end()
	return wire.Result{Process: id, Killed: true, ExitCode: 128 + int(syscall.SIGKILL)}, nil
}
