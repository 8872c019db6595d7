//go:build linux

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

func BenchmarkGrowth(b *testing.B) {
	files, _ := projectFiles()
	large, small := newWorkday(b, generated(b, 10*files)), newWorkday(b, generated(b, files))
	large.start()
	small.start()
	peers := small.calls()
	for i, row := range large.calls() {
		row.peer, row.target, row.theirs, row.beforeTheirs = "ours at a tenth of the files", 1.5, peers[i].ours, peers[i].before
		row.run()
	}

	c := large.client
	comparison{
		work: "`apply` of one file", peer: gitStatus, target: 1, rounds: 11, before: large.editSandbox, theirs: large.status,
		ours: func() { require.Equal(b, 1, c.Call("apply", nil).ChangedCount) },
	}.run()
	good := c.Call("snapshot", nil).Checkpoint
	comparison{
		work: "`restore` of one file", peer: gitStatus, target: 1, rounds: 11, before: large.editSandbox, theirs: large.status,
		ours: func() { require.Equal(b, 1, c.Call("restore", e2e.Args{"checkpoint": good}).ChangedCount) },
	}.run()
	var second *e2e.Client
	comparison{
		work: "A second server's start and first call", peer: gitStatus, target: 2, rounds: 5, theirs: large.status,
		beforeTheirs: func() { second.Process.Close() },
		ours: func() {
			second = large.Serve()
			second.Sh("true")
		},
	}.run()
	reportMemory(fmt.Sprintf("The server's peak at %d files", 10*files), megabytes(b, c.Process.Cmd.Process.Pid, "status", "VmHWM"), 150)
}

func BenchmarkHistory(b *testing.B) {
	after := func(checkpoints int) *e2e.Client {
		c := generated(b, 1000).Serve()
		for i := range checkpoints {
			c.Call("write", e2e.Args{"path": "counter", "content": strconv.Itoa(i)})
		}
		return c
	}
	ours, theirs := after(10_000), after(10)
	for _, call := range [][2]string{{"A command", "true"}, {"An edit", edit}} {
		// A tenth is the noise of this measurement.
		comparison{
			work: call[0] + " after 10,000 checkpoints", peer: "ours after 10", target: 1.1, rounds: 201,
			ours: func() { ours.Sh(call[1]) }, theirs: func() { theirs.Sh(call[1]) },
		}.run()
	}
}

func BenchmarkLargeFile(b *testing.B) {
	w := e2e.New(b)
	putRandom(b, w.Path("large"), 1e9)
	c := w.Serve()
	first := c.Call("snapshot", nil).Checkpoint
	c.Sh("echo more >> large")
	c.Call("restore", e2e.Args{"checkpoint": first})
	reportMemory("The server's peak while it copies, stores and restores a 1 GB file", megabytes(b, c.Process.Cmd.Process.Pid, "status", "VmHWM"), 100)
}

func BenchmarkIdle(b *testing.B) {
	const sandboxes = 200
	w := generated(b, 500)
	c := w.Serve()
	for i := range sandboxes {
		name := fmt.Sprint("box", i)
		c.Call("sandbox", e2e.Args{"action": "create", "name": name})
		c.Call("exec", e2e.Args{"command": "true", "sandbox": name})
	}
	var total float64
	guests := children(b, c.Process.Cmd.Process.Pid)
	require.GreaterOrEqual(b, len(guests), sandboxes)
	for _, pid := range guests {
		total += megabytes(b, pid, "smaps_rollup", "Pss")
	}
	reportMemory("An idle sandbox, of 200 (PSS)", total/float64(len(guests)), 10)

	editor, err := syscall.InotifyInit()
	require.NoError(b, err, "the sandboxes left no inotify instance")
	require.NoError(b, syscall.Close(editor))
}

func children(b *testing.B, parent int) (pids []int) {
	stats, err := filepath.Glob("/proc/[0-9]*/stat")
	require.NoError(b, err)
	for _, file := range stats {
		stat, _ := os.ReadFile(file) // It may have ended.
		if after := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:])); len(after) > 1 && after[0] != "Z" && after[1] == strconv.Itoa(parent) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(file)))
			pids = append(pids, pid)
		}
	}
	return pids
}
