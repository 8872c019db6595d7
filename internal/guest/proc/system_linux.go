package proc

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/threads"
)

// tagging guards this process's own RLIMIT_LOCKS.
var tagging sync.Mutex

// withTag runs fork with the tag in force, so that the child has it from its first instruction.
func withTag(mark tag, fork func()) (tagged bool) {
	tagging.Lock()
	defer tagging.Unlock()
	var usual unix.Rlimit
	if unix.Prlimit(0, unix.RLIMIT_LOCKS, &unix.Rlimit{Cur: uint64(mark), Max: unix.RLIM_INFINITY}, &usual) == nil {
		defer func() { _ = unix.Prlimit(0, unix.RLIMIT_LOCKS, &usual, nil) }()
		tagged = true
	}
	fork()
	return tagged
}

// pinnedPath names an open folder in a way that no command can change.
func pinnedPath(fd int, _ string) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// preferForOOM has the kernel kill a command, and not the guest, when memory runs out.
func preferForOOM(pid int) {
	const attempts = 20
	path := "/proc/" + strconv.Itoa(pid) + "/oom_score_adj"
	for range attempts {
		fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
		if err == nil {
			_, _ = unix.Write(fd, []byte("1000"))
			_ = unix.Close(fd)
		}
		// The file is root's until exec has made the child dumpable.
		if !errors.Is(err, unix.EACCES) {
			return
		}
		time.Sleep(50 * time.Microsecond)
	}
}

func hasChildren() bool {
	err := unix.Waitid(unix.P_ALL, 0, new(unix.Siginfo), unix.WEXITED|unix.WNOHANG|unix.WNOWAIT|unix.WALL, nil)
	return !errors.Is(err, unix.ECHILD)
}

// PIDs lists the processes of this PID namespace.
func PIDs() []int {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	folder, err := os.Open("/proc")
	if err != nil {
		return nil
	}
	defer folder.Close()
	names, _ := folder.Readdirnames(-1)
	var pids []int
	for _, name := range names {
		if name[0] >= '1' && name[0] <= '9' {
			pid, _ := strconv.Atoi(name)
			pids = append(pids, pid)
		}
	}
	return pids
}

// Parent returns the id of a process's parent, which is 0 if that is outside this PID namespace.
func Parent(pid int) (parent int, ok bool) {
	t, ok := readTask(pid)
	return t.parent, ok
}

func listTasks() []task {
	var tasks []task
	for _, pid := range PIDs() {
		threads.Quick.Do(func() {
			if t, ok := readTask(pid); ok {
				t.tag = readTag(pid)
				tasks = append(tasks, t)
			}
		})
	}
	return tasks
}

func readTask(pid int) (task, bool) {
	stat, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	// The name comes first, and may hold anything. Then: state, parent, group, session, and later the start.
	const start = 19
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if err != nil || len(fields) <= start {
		return task{}, false
	}
	parent, parentErr := strconv.Atoi(fields[1])
	session, sessionErr := strconv.Atoi(fields[3])
	// A process that is being reaped shows no parent and no session.
	ok := parentErr == nil && sessionErr == nil && session >= 0 && fields[0] != "X"
	born, _ := strconv.ParseInt(fields[start], 10, 64)
	return task{pid: pid, parent: parent, session: session, born: born, zombie: fields[0] == "Z"}, ok
}

func readTag(pid int) tag {
	var limit unix.Rlimit
	if unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit) != nil {
		return 0
	}
	return tag(limit.Cur)
}

// mayRun reports whether a process has a thread that is neither stopped, ended nor traced.
func mayRun(pid int) bool {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	folder := "/proc/" + strconv.Itoa(pid) + "/task/"
	entries, _ := os.ReadDir(folder) // It has ended.
	return slices.ContainsFunc(entries, func(thread os.DirEntry) bool {
		status, _ := os.ReadFile(folder + thread.Name() + "/status")
		_, state, _ := strings.Cut(string(status), "\nState:\t")
		return state != "" && !strings.ContainsAny(state[:1], "TtZX") && strings.Contains(state, "\nTracerPid:\t0\n")
	})
}

// clockTick is the unit of times in /proc.
const clockTick = 10 * time.Millisecond

// describeTask returns a process's arguments, and how long it has run.
func describeTask(t task) (argv []string, age time.Duration) {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	line, _ := os.ReadFile("/proc/" + strconv.Itoa(t.pid) + "/cmdline") // It has just ended.
	var sinceBoot unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &sinceBoot) // Every kernel has this clock.
	return strings.Split(strings.TrimRight(string(line), "\x00"), "\x00"), max(time.Duration(sinceBoot.Nano())-time.Duration(t.born)*clockTick, 0)
}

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
