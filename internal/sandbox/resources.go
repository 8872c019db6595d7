package sandbox

import (
	"math"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// The least that leaves room for a small command beside the guest. In a container each connected
// process adds a relay, and a server and the command line may be connected at once.
const (
	minNativePIDs    = 32
	minContainerPIDs = 64
	minMemory        = 32 * config.MiB
)

// DefaultPIDs is the bound on a sandbox's processes and threads, unless one is set. A build starts a
// compiler for each processor, and each of those may start a thread for each processor.
func DefaultPIDs(cpus int) int64 { return int64(max(4096, min(2*cpus*cpus, 32768))) }

func checkResources(provider string, r config.Resources) error {
	minPIDs := int64(minContainerPIDs)
	if provider == config.ProviderNative {
		minPIDs = minNativePIDs
	}
	switch {
	case provider == config.ProviderLocal:
	case r.PIDs > 0 && r.PIDs < minPIDs:
		return errs.InvalidArgument.Errorf("resources.pids is %d, and also counts the threads of the sandbox's own guest; "+
			"with the %s provider set it to at least %d, or remove it", r.PIDs, provider, minPIDs)
	case r.Memory > 0 && r.Memory < minMemory:
		return errs.InvalidArgument.Errorf("resources.memory is %s, and also counts the sandbox's own guest; set it to at least %s, or remove it",
			text.Size(int64(r.Memory)), text.Size(int64(minMemory)))
	}
	return nil
}

// inForce reports whether a guest has the limits that were changed from old to want.
func inForce(has wire.Limits, old, want config.Resources) bool {
	// The kernel rounds a limit. One that was lifted gives way to a default, which is not known here.
	holds := func(has, old, want float64) bool {
		near := func(limit float64) bool { return math.Abs(has-limit) <= limit/100 }
		return old == want || want == 0 && !near(old) || near(want)
	}
	return holds(float64(has.Memory), float64(old.Memory), float64(want.Memory)) &&
		holds(has.CPUs, old.CPUs, want.CPUs) && holds(float64(has.PIDs), float64(old.PIDs), float64(want.PIDs))
}
