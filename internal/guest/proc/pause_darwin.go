package proc

import "golang.org/x/sys/unix"

// mayRun reports whether a process is neither stopped, ended nor traced.
func mayRun(pid int) bool {
	const (
		stopped = 4     // SSTOP, after which comes SZOMB
		traced  = 0x800 // P_TRACED
	)
	info, err := unix.SysctlKinfoProc("kern.proc.pid", pid)
	return err == nil && info.Proc.P_stat < stopped && info.Proc.P_flag&traced == 0
}
