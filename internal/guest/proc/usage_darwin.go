package proc

// Only the provider local runs a guest here, and it has no limits.

func readUsage(int) usage                { return usage{} }
func systemTasks() (count, newest int64) { return 0, 0 }
func oomKills() int64                    { return 0 }

// PIDs lists the processes of this PID namespace, and there is none here.
func PIDs() []int { return nil }
