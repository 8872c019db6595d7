package guest

import (
	"context"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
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
// It hides the process from commands, adopts their orphans, and keeps its descriptors from them. As PID 1
// it ignores every signal that it can, since commands may send those: stop it with [wire.Shutdown] or SIGKILL.
// Dropping capabilities is the provider's work.
func Run(options Options) error {
	yieldMemory() // Once the process is hidden, it cannot open its own score.
	adopts, err := seclude()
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
	limits := openLimits(options)
	fitRuntime(options.inForce(limits))
	return serve(ctx, options, limits, adopts)
}

// inForce adds the guest's own bound on processes to the limits of the cgroups.
func (o Options) inForce(group *cgroup.Group) wire.Limits {
	limits := group.Limits()
	if o.PIDs > 0 && (limits.PIDs == 0 || o.PIDs < limits.PIDs) {
		limits.PIDs = o.PIDs
	}
	return limits
}

// discardSignals catches rather than ignores them, since commands would inherit the ignoring.
func discardSignals() {
	const lastStandard = 31
	unread := make(chan os.Signal, 1)
	for number := syscall.Signal(1); number <= lastStandard; number++ {
		if number != syscall.SIGURG && number != syscall.SIGPROF && number != syscall.SIGCHLD {
			signal.Notify(unread, number)
		}
	}
}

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
