package sandbox

import (
	"math"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

func checkResources(kind provider.Kind, r config.Resources) error {
	least := kind.Properties.MinResources
	switch {
	case r.PIDs > 0 && r.PIDs < least.PIDs:
		return errs.InvalidArgument.Errorf("resources.pids is %d, and also counts the threads of the sandbox's own guest; "+
			"with the %s provider set it to at least %d, or remove it", r.PIDs, kind.Name, least.PIDs)
	case r.Memory > 0 && int64(r.Memory) < least.Memory:
		return errs.InvalidArgument.Errorf("resources.memory is %s, and also counts the sandbox's own guest; set it to at least %s, or remove it",
			text.Size(int64(r.Memory)), text.Size(least.Memory))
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
