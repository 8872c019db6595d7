package proc

import (
	"bytes"
	"os"
	"strconv"
	"strings"
	"time"

	"sandbox-mcp/internal/guest/threads"
)

// clockTick is the unit of times in /proc.
const clockTick = 10 * time.Millisecond

// readUsage gives zeros for a process that has gone.
func readUsage(pid int) (used usage) {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	folder := "/proc/" + strconv.Itoa(pid)
	stat, _ := os.ReadFile(folder + "/stat")
	// Counted from the field after the name. The counts of reaped children follow the process's own.
	const faults, ticks, threadCount = 7, 11, 17
	if f := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])); len(f) > threadCount {
		used.threads, used.faults = sum(f[threadCount]), sum(f[faults:faults+4]...)
		used.cpu = time.Duration(sum(f[ticks:ticks+4]...)) * clockTick
	}
	// The first count lacks writes to mapped files, and the second those to files in memory.
	io, _ := os.ReadFile(folder + "/io")
	used.written = max(valueOf(io, "wchar:"), valueOf(io, "write_bytes:"))
	return used
}

func sum(numbers ...string) (total int64) {
	for _, number := range numbers {
		n, _ := strconv.ParseInt(number, 10, 64)
		total += n
	}
	return total
}

// valueOf reads a line other than the first from a list of names and numbers.
func valueOf(list []byte, name string) int64 {
	_, rest, _ := bytes.Cut(list, []byte("\n"+name+" "))
	value, _, _ := bytes.Cut(rest, []byte("\n"))
	return sum(string(value))
}

// systemTasks returns the number of threads on the whole machine, and the newest PID of this namespace.
func systemTasks() (count, newest int64) {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	load, _ := os.ReadFile("/proc/loadavg")
	_, rest, _ := strings.Cut(strings.TrimSpace(string(load)), "/")
	total, last, _ := strings.Cut(rest, " ")
	return sum(total), sum(last)
}

// oomKills counts the processes that the machine has killed for lack of memory.
func oomKills() int64 {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	counters, _ := os.ReadFile("/proc/vmstat")
	return valueOf(counters, "oom_kill")
}
