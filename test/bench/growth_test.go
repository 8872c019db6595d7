//go:build linux

package bench

import (
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
)

// generated returns a world with distinct files of 2 KB, ten to a folder as in the Go distribution.
func generated(b *testing.B, files int) *e2e.World {
	w := e2e.New(b)
	for i := range files {
		w.Put(fmt.Sprintf("%d/%d/%d/%d.txt", i/15000, i/500%30, i/10%50, i%10), strings.Repeat(fmt.Sprintf("line of %07d\n", i), 128))
	}
	return w
}

// compare times the calls that must cost the same in both sandboxes.
func compare(ours, theirs *e2e.Client, work, peer string, target float64) {
	for _, call := range [][2]string{{"A command", "true"}, {"An edit", "echo x >> 0/0/0/0.txt"}} {
		comparison{
			work: call[0] + " " + work, peer: peer, target: target, rounds: 201,
			ours: func() { ours.Sh(call[1]) }, theirs: func() { theirs.Sh(call[1]) },
		}.run()
	}
}

func BenchmarkGrowth(b *testing.B) {
	const peer = "ours at 15,000"
	worlds, clients := []*e2e.World{generated(b, 150_000), generated(b, 15_000)}, make([]*e2e.Client, 2)
	first := func(i int) func() {
		next := scratch(worlds[i], "state")
		return func() {
			worlds[i].Flags = []string{"--state-dir", next()}
			clients[i] = worlds[i].Serve()
			clients[i].Call("snapshot", nil)
		}
	}
	comparison{
		work: "First copy at 150,000 files", peer: peer, target: 10, rounds: 3, ours: first(0), theirs: first(1),
		before: func() {
			for _, c := range clients {
				if c != nil {
					c.Process.Close()
				}
			}
			syscall.Sync()
		},
	}.run()
	syscall.Sync()
	compare(clients[0], clients[1], "at 150,000 files", peer, 1.5)
	comparison{
		work: "`snapshot` at 150,000 files", peer: peer, target: 10, rounds: 11,
		ours: func() { clients[0].Call("snapshot", nil) }, theirs: func() { clients[1].Call("snapshot", nil) },
	}.run()
	reportMemory("The server's peak at 150,000 files", megabytes(b, clients[0].Process.Cmd.Process.Pid, "status", "VmHWM"), 150)
}

func BenchmarkHistory(b *testing.B) {
	after := func(checkpoints int) *e2e.Client {
		c := generated(b, 1000).Serve()
		for i := range checkpoints {
			c.Call("write", e2e.Args{"path": "counter", "content": strconv.Itoa(i)})
		}
		return c
	}
	// A tenth is the noise of this measurement.
	compare(after(10_000), after(10), "after 10,000 checkpoints", "ours after 10", 1.1)
}

func BenchmarkLargeFile(b *testing.B) {
	w := e2e.New(b)
	file, err := os.Create(w.Path("large"))
	require.NoError(b, err)
	_, err = io.CopyN(file, rand.Reader, 1e9)
	require.NoError(b, err)
	require.NoError(b, file.Close())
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
