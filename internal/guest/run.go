package guest

import (
	"context"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"

	"sandbox-mcp/internal/guest/cgroup"
	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
)

const (
	maxProcs  = 8
	tightPIDs = 256 // under this limit, the guest's threads would crowd out commands
)

// Run makes this process the guest, and returns when the guest has ended, with every command.
//
// It hides the process from commands, adopts their orphans, and keeps its descriptors from them. As PID 1 it ignores
// every signal that it can, because commands could send them: stop it with [wire.Shutdown] or SIGKILL. Dropping
// capabilities is the provider's job.
func Run(options Options) error {
	raiseOOMScore() // Once the process is hidden, it cannot open its own score.
	adopts, err := isolateProcess()
	if err != nil {
		return err
	}
	if options.CloseParents {
		closeParents(options.Root, os.Getenv("HOME"))
	}
	ctx := context.Background()
	if os.Getpid() == 1 {
		discardSignals()
	} else {
		var stop func()
		ctx, stop = signal.NotifyContext(ctx, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
		defer stop()
	}
	limits := openCgroups()
	fitRuntime(options.limitsInForce(limits))
	return serve(ctx, options, limits, adopts)
}

// limitsInForce combines the guest's own PID limit with the limits of the cgroups.
func (o Options) limitsInForce(group *cgroup.Group) wire.Limits {
	limits := group.Limits()
	if o.PIDs > 0 && (limits.PIDs == 0 || o.PIDs < limits.PIDs) {
		limits.PIDs = o.PIDs
	}
	return limits
}

// discardSignals catches signals and drops them. It cannot ignore them, because commands would inherit that.
func discardSignals() {
	const lastStandard = 31
	unread := make(chan os.Signal, 1)
	for number := syscall.Signal(1); number <= lastStandard; number++ {
		if number != syscall.SIGURG && number != syscall.SIGPROF && number != syscall.SIGCHLD {
			signal.Notify(unread, number)
		}
	}
}

// fitRuntime sizes the Go runtime to the sandbox's limits.
func fitRuntime(limits wire.Limits) {
	procs := min(runtime.GOMAXPROCS(0), maxProcs)
	if limits.PIDs > 0 && limits.PIDs < tightPIDs {
		procs = min(procs, 2)
	}
	if limits.Memory > 0 {
		debug.SetMemoryLimit(limits.Memory / 2)
	}
	threads.Fit(procs)
}

// oomScore is above that of the machine's other programs, and below that of commands.
const oomScore = 500

// raiseOOMScore makes the sandbox the first thing that the kernel kills when the machine runs out of memory. A command
// gets a still higher score just after it starts; a process that it starts before then inherits this one.
func raiseOOMScore() {
	const path = "/proc/self/oom_score_adj"
	current, _ := os.ReadFile(path)
	if score, err := strconv.Atoi(strings.TrimSpace(string(current))); err == nil && score < oomScore {
		_ = os.WriteFile(path, []byte(strconv.Itoa(oomScore)), 0) // Commands get theirs all the same.
	}
}

// closeParents removes the write permission from the folders above the workspace. Work there, such as a worktree at
// ../side, would be in no checkpoint, so it should fail at once. This guards only against mistakes. It works for root
// too, because root has no capabilities in a sandbox.
func closeParents(root, home string) {
	const writeBits = 0o222
	if resolved, err := filepath.EvalSymlinks(home); err == nil {
		home = resolved
	}
	for dir := filepath.Dir(root); dir != home; dir = filepath.Dir(dir) {
		info, err := os.Stat(dir)
		if err == nil && info.Mode()&writeBits != 0 && info.Mode()&fs.ModeSticky == 0 && !wire.IsToolFolder(dir, home) {
			_ = os.Chmod(dir, info.Mode()&^writeBits) // If this fails, commands cannot write there either.
		}
		if filepath.Dir(dir) == "/" {
			return
		}
	}
}
