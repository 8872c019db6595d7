package proc

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"sandbox-mcp/internal/guest/threads"
)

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
