package native

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/support/text"
)

// Where systemd runs, only it may make cgroups in its slices. So a sandbox gets its limits from a scope, which systemd
// makes on request and removes when the last process in it has ended.

const (
	// systemdMark exists if systemd manages this machine, as sd_booted(3) says.
	systemdMark = "/run/systemd/system"

	scopeTimeout = 10 * time.Second
	scopePoll    = 2 * time.Millisecond
)

// limitInScope is [hierarchy.limit] through systemd. The file membership lists the cgroups of the process.
func limitInScope(root, membership string, pid int, resources provider.Resources) (groups []group, notes []string) {
	unit := fmt.Sprintf("sandbox-mcp-%d.scope", pid)
	failure := startScope(unit, membership, pid, resources)
	h := hierarchy{root: root, membership: read(membership)}
	for _, d := range cgroupLimits(resources) {
		g, err := h.own(d.controller), failure
		if err == nil && (filepath.Base(g.Path) != unit || !exists(filepath.Join(g.Path, d.files(g)[0][0]))) {
			err = fmt.Errorf("systemd gives this user no %s controller", d.controller)
		}
		switch {
		case err == nil && !slices.Contains(groups, g):
			groups = append(groups, g)
		case err != nil && d.controller != "pids": // The guest enforces that limit itself.
			notes = append(notes, fmt.Sprintf("the limit %s is not in force (%v); it needs a systemd for this user, as after "+
				"`loginctl enable-linger`, with `Delegate=cpu memory pids` in user@.service, or else the provider docker", d.text, err))
		}
	}
	return groups, notes
}

// startScope returns when the process is in the scope. systemd-run cannot put a running process into one.
func startScope(unit, membership string, pid int, r provider.Resources) error {
	// Without Delegate, systemd would end the whole sandbox when the kernel kills one command for its memory.
	properties := [][]string{{"PIDs", "au", "1", strconv.Itoa(pid)}, {"Delegate", "b", "true"}, {"CollectMode", "s", "inactive-or-failed"}}
	set := func(name string, value int64) {
		properties = append(properties, []string{name, "t", strconv.FormatInt(value, 10)})
	}
	if r.Memory > 0 {
		set("MemoryMax", r.Memory)
		set("MemorySwapMax", 0)
	}
	if r.CPUs > 0 {
		set("CPUQuotaPerSecUSec", provider.CPUQuota(r.CPUs)*time.Second.Microseconds()/provider.CPUPeriod)
	}
	if r.PIDs > 0 {
		set("TasksMax", r.PIDs)
	}
	manager := "--user"
	if os.Geteuid() == 0 {
		manager = "--system"
	}
	ctx, cancel := context.WithTimeout(context.Background(), scopeTimeout)
	defer cancel()
	call := []string{
		manager, "call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager",
		"StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", strconv.Itoa(len(properties)),
	}
	cmd := exec.CommandContext(ctx, "busctl", slices.Concat(call, slices.Concat(properties...), []string{"0"})...)
	// Some clients start the server with hardly any variables. Of two with one name, the later counts.
	cmd.Env = append([]string{fmt.Sprint("XDG_RUNTIME_DIR=/run/user/", os.Geteuid())}, os.Environ()...)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("systemd made no scope: %w: %s", err, text.Line(strings.TrimSpace(string(output))))
	}
	for !strings.Contains(read(membership), "/"+unit) {
		if poll.Sleep(ctx, scopePoll) != nil {
			return errors.New("systemd did not move the sandbox into its scope")
		}
	}
	return nil
}
