package proc

import "golang.org/x/sys/unix"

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
