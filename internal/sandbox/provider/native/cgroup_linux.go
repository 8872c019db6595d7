package native

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/onhost"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	groupsFile = "cgroups"
)

// A group is a cgroup of one sandbox. Controller is "" in version 2, where one group has them all.
type group struct{ Path, Controller string }

// A cgroupLimit is one limit, as the files to write in each version of cgroups. Only the first file must exist.
type cgroupLimit struct {
	controller, text string
	v1, v2           [][2]string
}

func (d cgroupLimit) files(g group) [][2]string {
	if g.Controller == "" {
		return d.v2
	}
	return d.v1
}

func cgroupLimits(r provider.Resources) (all []cgroupLimit) {
	if r.Memory > 0 {
		size := strconv.FormatInt(r.Memory, 10)
		all = append(all, cgroupLimit{
			"memory", fmt.Sprintf("memory %g MiB", float64(r.Memory)/(1<<20)),
			[][2]string{{"memory.limit_in_bytes", size}, {"memory.memsw.limit_in_bytes", size}},
			[][2]string{{"memory.max", size}, {"memory.swap.max", "0"}},
		})
	}
	if r.CPUs > 0 {
		quota := provider.CPUQuota(r.CPUs)
		all = append(all, cgroupLimit{
			"cpu", fmt.Sprintf("cpus %g", r.CPUs),
			[][2]string{{"cpu.cfs_quota_us", strconv.FormatInt(quota, 10)}},
			[][2]string{{"cpu.max", fmt.Sprint(quota, provider.CPUPeriod)}},
		})
	}
	if r.PIDs > 0 {
		files := [][2]string{{"pids.max", strconv.FormatInt(r.PIDs, 10)}}
		all = append(all, cgroupLimit{"pids", fmt.Sprint("pids ", r.PIDs), files, files})
	}
	return all
}

// limit puts a process under as many of the limits as this user can have, and notes the others.
func limit(folder onhost.Folder, pid int, resources provider.Resources) (groups []group, notes []string) {
	if kernelBoundsPIDs() {
		resources.PIDs = 0
	}
	if resources == (provider.Resources{}) {
		return nil, nil
	}
	if exists(systemdMark) {
		return limitInScope(cgroupRoot, fmt.Sprintf("/proc/%d/cgroup", pid), pid, resources)
	}
	return hierarchy{root: cgroupRoot, membership: read("/proc/self/cgroup")}.limit(folder, pid, resources)
}

// A hierarchy is the system's cgroups, and a process's place in them.
type hierarchy struct{ root, membership string }

// limit makes the groups itself, on a system without systemd.
func (h hierarchy) limit(folder onhost.Folder, pid int, resources provider.Resources) (groups []group, notes []string) {
	sum := sha256.Sum256([]byte(folder))
	name := fmt.Sprintf("sandbox-mcp-%x", sum[:8])
	for _, d := range cgroupLimits(resources) {
		g, err := h.parent(d.controller)
		if err == nil {
			g.Path = filepath.Join(g.Path, name)
			err = g.apply(folder, d, pid)
		}
		if err != nil && d.controller == "pids" {
			continue // The guest enforces that limit itself.
		} else if err != nil {
			notes = append(notes, fmt.Sprintf("the limit %s is not in force (%v); start sandbox-mcp in "+
				"a cgroup that this user may write to, or use the provider docker", d.text, err))
			continue
		}
		if !slices.Contains(groups, g) {
			groups = append(groups, g)
		}
	}
	return groups, notes
}

// own returns the process's group for a controller.
func (h hierarchy) own(controller string) group {
	unified := ""
	for line := range strings.Lines(h.membership) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		switch {
		case len(fields) < 3:
		case fields[1] == "":
			unified = filepath.Join(h.root, filepath.Clean(fields[2]))
		case slices.Contains(strings.Split(fields[1], ","), controller):
			path := filepath.Join(h.root, controller, fields[2])
			if !exists(path) { // A container has its own group at the top.
				path = filepath.Join(h.root, controller)
			}
			return group{Path: realPath(path), Controller: controller}
		}
	}
	return group{Path: unified}
}

// parent returns the group in which to make one for a controller.
func (h hierarchy) parent(controller string) (group, error) {
	own := h.own(controller)
	if own.Controller != "" {
		return own, nil
	}
	// A group of version 2 that holds processes can have no limited children, so ours becomes a sibling.
	for path := own.Path; within(path, h.root); path = filepath.Dir(path) {
		if enabled := strings.Fields(read(path + "/cgroup.subtree_control")); len(enabled) > 0 && unix.Access(path, unix.W_OK) == nil {
			if slices.Contains(enabled, controller) || writeControl(path, "cgroup.subtree_control", "+"+controller) == nil {
				return group{Path: path}, nil
			}
			break
		}
	}
	return group{}, fmt.Errorf("no cgroup of this user's has the %s controller", controller)
}

func (g group) apply(folder onhost.Folder, d cgroupLimit, pid int) error {
	// The record comes first, so that no crash leaves a group that nothing knows of.
	if err := os.WriteFile(folder.Path(groupsFile), []byte(read(folder.Path(groupsFile))+g.Path+"\n"), 0o600); err != nil {
		return err
	}
	if err := os.Mkdir(g.Path, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	for i, file := range d.files(g) {
		if err := writeControl(g.Path, file[0], file[1]); err != nil && (i == 0 || !errors.Is(err, fs.ErrNotExist)) {
			return err
		}
	}
	return writeControl(g.Path, "cgroup.procs", strconv.Itoa(pid))
}

func writeControl(dir, name, value string) error {
	file, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}

// removeGroups keeps the record of a group that is still busy, for the next call.
func removeGroups(folder onhost.Folder) {
	busy := false
	for line := range strings.Lines(read(folder.Path(groupsFile))) {
		busy = errors.Is(unix.Rmdir(strings.TrimSuffix(line, "\n")), unix.EBUSY) || busy
	}
	if !busy {
		_ = os.Remove(folder.Path(groupsFile))
	}
}

// pidLimit returns a sandbox's bound on processes and threads. The default leaves half of the user's own
// allowance to their other programs.
func pidLimit(asked int64) int64 {
	own := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_NPROC, &own) // It fails only for a bad argument.
	if os.Geteuid() == 0 {
		own.Cur = unix.RLIM_INFINITY
	}
	if asked > 0 {
		return int64(min(uint64(asked), own.Cur))
	}
	return int64(min(uint64(provider.DefaultPIDs(runtime.NumCPU())), own.Cur/2))
}

// kernelBoundsPIDs reports whether RLIMIT_NPROC bounds a sandbox, with no cgroup. Root is exempt from it, and
// before Linux 5.14 it counts all the user's processes, not those of one user namespace.
func kernelBoundsPIDs() bool {
	var major, minor int
	_, _ = fmt.Sscanf(read("/proc/sys/kernel/osrelease"), "%d.%d", &major, &minor)
	return os.Geteuid() != 0 && (major > 5 || major == 5 && minor >= 14)
}

// boundPIDs runs in a sandbox's first process. Commands cannot raise the limit again.
func boundPIDs(limit int64) error {
	if !kernelBoundsPIDs() {
		return nil
	}
	if err := unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: uint64(limit), Max: uint64(limit)}); err != nil {
		return fmt.Errorf("limit the sandbox to %d processes: %w", limit, err)
	}
	return nil
}
