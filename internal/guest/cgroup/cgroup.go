// Package cgroup reads a sandbox's resource limits, and tells when one was hit, on cgroup versions 1 and 2.
// What it cannot read counts as no limit.
package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/text"
)

// unlimited is a little below the huge number that version 1 uses for no limit.
const unlimited = 1 << 62

// A Group is the cgroups of a sandbox.
type Group struct {
	folders []*os.File

	// These stay open, since every command reads them twice.
	memoryEvents, pidEvents *os.File
}

// New returns the group in these open folders, which it then owns.
func New(folders []*os.File) *Group {
	g := &Group{folders: folders}
	g.memoryEvents = g.open("memory.events", "memory.oom_control")
	g.pidEvents = g.open("pids.events")
	return g
}

// Find opens the folders under mount that membership names, which is the content of /proc/self/cgroup.
func Find(mount, membership string) []*os.File {
	var folders []*os.File
	for line := range strings.Lines(membership) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 || !slices.ContainsFunc(strings.Split(fields[1], ","), wanted) {
			continue
		}
		// A container sees its own cgroup as the top, whatever path it is told.
		top := filepath.Join(mount, fields[1])
		for _, path := range []string{filepath.Join(top, fields[2]), top} {
			if folder, err := os.Open(path); err == nil {
				folders = append(folders, folder)
				break
			}
		}
	}
	return folders
}

func wanted(controller string) bool {
	return controller == "" || controller == "memory" || controller == "pids" || controller == "cpu"
}

// Close closes the group's files.
func (g *Group) Close() {
	for _, file := range append(slices.Clone(g.folders), g.memoryEvents, g.pidEvents) {
		_ = file.Close()
	}
}

func (g *Group) open(names ...string) *os.File {
	for _, folder := range g.folders {
		for _, name := range names {
			if fd, err := unix.Openat(int(folder.Fd()), name, unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
				return os.NewFile(uintptr(fd), name)
			}
		}
	}
	return nil
}

func words(file *os.File) []string {
	if file == nil {
		return nil
	}
	var buffer [512]byte
	n, _ := unix.Pread(int(file.Fd()), buffer[:], 0)
	return strings.Fields(string(buffer[:max(n, 0)]))
}

// number reads the word at index of the first of these files that exists.
func (g *Group) number(index int, names ...string) int64 {
	file := g.open(names...)
	defer file.Close()
	if all := words(file); index < len(all) {
		if n, err := strconv.ParseInt(all[index], 10, 64); err == nil && n > 0 && n < unlimited {
			return n
		}
	}
	return 0
}

// Limits returns the limits in force.
func (g *Group) Limits() wire.Limits {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	limits := wire.Limits{Memory: g.number(0, "memory.max", "memory.limit_in_bytes"), PIDs: g.number(0, "pids.max")}
	if period := max(g.number(1, "cpu.max"), g.number(0, "cpu.cfs_period_us")); period > 0 {
		limits.CPUs = float64(g.number(0, "cpu.max", "cpu.cfs_quota_us")) / float64(period)
	}
	return limits
}

// Hits counts how often each limit has been hit.
type Hits struct{ memory, pids int64 }

// Hits returns the present counts.
func (g *Group) Hits() Hits {
	threads.Quick.Enter()
	defer threads.Quick.Leave()
	return Hits{memory: counter(g.memoryEvents, "oom_kill"), pids: counter(g.pidEvents, "max")}
}

func counter(file *os.File, name string) int64 {
	all := words(file)
	i := slices.Index(all, name)
	if i < 0 || i+1 == len(all) {
		return 0
	}
	n, _ := strconv.ParseInt(all[i+1], 10, 64)
	return n
}

// HitSince returns a sentence for each limit that was hit after the counts were taken.
func (g *Group) HitSince(before Hits) []string {
	now := g.Hits()
	if now == before {
		return nil
	}
	limits := g.Limits()
	var sentences []string
	if now.memory > before.memory {
		what := "The sandbox ran out of memory"
		if limits.Memory > 0 {
			what = "The sandbox hit its memory limit of " + text.Size(limits.Memory)
		}
		sentences = append(sentences, what+", and a process was killed; use less, or raise resources.memory.")
	}
	if now.pids > before.pids {
		sentences = append(sentences, PIDLimitHit(limits.PIDs))
	}
	return sentences
}

// PIDLimitHit is the sentence for a process that could not start. A limit of zero is unknown.
func PIDLimitHit(limit int64) string {
	what := "The sandbox hit its PID limit"
	if limit > 0 {
		what += fmt.Sprintf(" of %d processes and threads", limit)
	}
	return what + "; run fewer processes at once, or raise resources.pids."
}
