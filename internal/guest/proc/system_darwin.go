package proc

import (
	"time"

	"golang.org/x/sys/unix"
)

// withTag has no tag to give here, so a process that leaves both its session and its parent escapes.
func withTag(_ tag, fork func()) (tagged bool) {
	fork()
	return false
}

func pinnedPath(_ int, path string) string { return path }

func preferForOOM(int) {}

// hasChildren is never asked here, since no process can adopt orphans.
func hasChildren() bool { return true }

func listTasks() []task {
	const zombie = 5 // SZOMB
	all, _ := unix.SysctlKinfoProcSlice("kern.proc.all")
	var tasks []task
	for i := range all {
		pid := int(all[i].Proc.P_pid)
		if session, err := unix.Getsid(pid); err == nil && pid > 0 {
			tasks = append(tasks, task{
				pid: pid, parent: int(all[i].Eproc.Ppid), session: session, born: all[i].Proc.P_starttime.Nano(), zombie: all[i].Proc.P_stat == zombie,
			})
		}
	}
	return tasks
}

// describeTask returns a process's name, and how long it has run.
func describeTask(t task) (argv []string, age time.Duration) {
	if info, err := unix.SysctlKinfoProc("kern.proc.pid", t.pid); err == nil {
		argv = []string{unix.ByteSliceToString(info.Proc.P_comm[:])}
	}
	return argv, time.Since(time.Unix(0, t.born))
}

// mayRun reports whether a process is neither stopped, ended nor traced.
func mayRun(pid int) bool {
	const (
		stopped = 4     // SSTOP, after which comes SZOMB
		traced  = 0x800 // P_TRACED
	)
	info, err := unix.SysctlKinfoProc("kern.proc.pid", pid)
	return err == nil && info.Proc.P_stat < stopped && info.Proc.P_flag&traced == 0
}

// Only the provider local runs a guest on macOS, and it has no limits to measure.

func readUsage(int) usage                { return usage{} }
func systemTasks() (count, newest int64) { return 0, 0 }
func oomKills() int64                    { return 0 }

// PIDs lists the processes of this PID namespace, and there is none here.
func PIDs() []int { return nil }

func socketsFrom(int) []string   { return nil }
func hasOpen(int, []string) bool { return false }
