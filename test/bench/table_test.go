// Package bench measures the product through MCP, beside its peers on the same work. Run test/bench/run.
package bench

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

// The rows of the two tables, which are printed after the last benchmark.
var timeRows, memoryRows []string

func TestMain(m *testing.M) {
	code := m.Run()
	for _, table := range [][]string{
		append([]string{"| Work | Ours | Peer | The peer's | Ratio | Target |", "|---|--:|---|--:|--:|--:|"}, timeRows...),
		append([]string{"| Memory | Ours | Target |", "|---|--:|--:|"}, memoryRows...),
	} {
		if len(table) > 2 {
			fmt.Printf("\n%s\n", strings.Join(table, "\n"))
		}
	}
	os.Exit(code)
}

// A comparison times two actions in turns, so that a change in the machine's load falls on both.
type comparison struct {
	work, peer   string
	target       float64 // the most that ours may be, as a share of the peer's
	rounds       int
	before       func() // each round, untimed; may be nil
	ours, theirs func()
	beforeTheirs func() // like before, but after ours
}

func (r comparison) run() {
	var times [2][]time.Duration
	for range r.rounds {
		for i, action := range []func(){r.ours, r.theirs} {
			if prepare := []func(){r.before, r.beforeTheirs}[i]; prepare != nil {
				prepare()
			}
			start := time.Now()
			action()
			times[i] = append(times[i], time.Since(start))
		}
	}
	ours, theirs := median(times[0]), median(times[1])
	timeRows = append(timeRows, fmt.Sprintf("| %s | %s | %s | %s | %.2f | %s |",
		r.work, millis(ours), r.peer, millis(theirs), ours/theirs, judge(ours/theirs, r.target, "")))
}

func reportSize(work, peer string, ours, theirs int64, target float64) {
	ratio := float64(ours) / float64(theirs)
	timeRows = append(timeRows, fmt.Sprintf("| %s | %.1f MB | %s | %.0f MB | %.2f | %s |",
		work, float64(ours)/(1<<20), peer, float64(theirs)/(1<<20), ratio, judge(ratio, target, "")))
}

func median(times []time.Duration) float64 {
	slices.Sort(times)
	return times[len(times)/2].Seconds() * 1000
}

func millis(ms float64) string {
	if ms < 100 {
		return fmt.Sprintf("%.1f ms", ms)
	}
	return fmt.Sprintf("%.0f ms", ms)
}

func judge(value, target float64, unit string) string {
	if value > target {
		unit += ", missed"
	}
	return fmt.Sprint(target, unit)
}

func reportMemory(what string, megabytes, target float64) {
	memoryRows = append(memoryRows, fmt.Sprintf("| %s | %.1f MB | %s |", what, megabytes, judge(megabytes, target, " MB")))
}

// megabytes reads a figure such as VmHWM from a file of a process.
func megabytes(b *testing.B, pid int, file, field string) float64 {
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	require.NoError(b, err)
	_, rest, _ := strings.Cut(string(data), "\n"+field+":")
	kibibytes, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
	require.NoError(b, err)
	return kibibytes * 1024 / 1e6
}

func run(b *testing.B, dir string, argv ...string) {
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Dir = dir
	require.NoError(b, cmd.Run(), "%q", argv)
}

func output(b *testing.B, argv ...string) string {
	out, err := exec.Command(argv[0], argv[1:]...).Output()
	require.NoError(b, err, "%q", argv)
	return strings.TrimSpace(string(out))
}

// projectFiles returns the number of files in a project of the usual size, and whether BENCH_FILES has set it.
func projectFiles() (files int, set bool) {
	if files, err := strconv.Atoi(os.Getenv("BENCH_FILES")); err == nil {
		return files, true
	}
	return 15_000, false
}

// project returns a world whose project is a copy of the Go distribution, unless BENCH_FILES is set.
func project(b *testing.B) *e2e.World {
	if files, set := projectFiles(); set {
		return generated(b, files)
	}
	w := e2e.New(b)
	run(b, "", "cp", "-aL", output(b, "go", "env", "GOROOT")+"/.", w.Project)
	return w
}

// generated returns a world with distinct files of 2 KB, ten to a folder as in the Go distribution.
func generated(b *testing.B, files int) *e2e.World {
	w := e2e.New(b)
	w.Put(edited, "package fmt\n")
	for i := range files {
		w.Put(fmt.Sprintf("%d/%d/%d/%d.txt", i/15000, i/500%30, i/10%50, i%10), strings.Repeat(fmt.Sprintf("line of %07d\n", i), 128))
	}
	return w
}

// scratch returns a function that gives a new path in a world each time.
func scratch(w *e2e.World, prefix string) func() string {
	n := 0
	return func() string {
		n++
		return filepath.Join(w.Root, fmt.Sprint(prefix, n))
	}
}
