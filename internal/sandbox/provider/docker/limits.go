package docker

import (
	"cmp"
	"context"
	"encoding/json"
	"strings"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/system"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

const (
	relayPIDs = 16 // the most that a relay and the engine's helper that starts it need
	// memoryStep keeps the default the same when the engine's total moves a little between boots.
	memoryStep = 256 << 20
)

// limitsFor fills in the defaults: half of the engine's memory with no swap, and all of its processors. Where the
// engine cannot enforce a limit, a default is left out, and a limit that was asked for is an error.
func limitsFor(asked provider.Resources, engine *system.Info) (limits container.Resources, err error) {
	var lacking []string
	if engine.MemoryLimit {
		limits.Memory = cmp.Or(asked.Memory, max(engine.MemTotal/2/memoryStep, 1)*memoryStep)
		limits.MemorySwap = limits.Memory
	} else if asked.Memory > 0 {
		lacking = append(lacking, "resources.memory")
	}
	// On cgroups version 2, Podman has quotas but reports none. An engine that really lacks them warns: see
	// [checkWarnings].
	if all := float64(engine.NCPU); engine.CPUCfsQuota || asked.CPUs > 0 && engine.CgroupVersion == "2" {
		limits.CPUPeriod, limits.CPUQuota = provider.CPUPeriod, provider.CPUQuota(min(cmp.Or(asked.CPUs, all), all))
	} else if asked.CPUs > 0 {
		lacking = append(lacking, "resources.cpus")
	}
	if engine.PidsLimit {
		limits.PidsLimit = new(cmp.Or(asked.PIDs, provider.DefaultPIDs(engine.NCPU)))
	} else if asked.PIDs > 0 {
		lacking = append(lacking, "resources.pids")
	}
	if len(lacking) > 0 {
		return limits, errs.Unavailable.Errorf("the Docker engine cannot enforce %s; give it the cgroup controllers, or remove the setting", strings.Join(lacking, " or "))
	}
	return limits, nil
}

// checkWarnings catches an engine that took a limit on processors, and dropped it.
func checkWarnings(warnings []string) error {
	for _, warning := range warnings {
		if strings.Contains(warning, "CPU") && strings.Contains(warning, "discarded") {
			return errs.Unavailable.Errorf("the Docker engine cannot enforce resources.cpus (%s); give it the cgroup controllers, or remove the setting", warning)
		}
	}
	return nil
}

// updateLimits brings a container's limits, running or not, to those asked for.
func (p *Provider) updateLimits(ctx context.Context, c container.InspectResponse, asked provider.Resources, engine *system.Info) error {
	want, err := limitsFor(asked, engine)
	if err != nil {
		return err
	}
	has := c.HostConfig.Resources
	samePIDs := want.PidsLimit == nil || has.PidsLimit != nil && *has.PidsLimit == *want.PidsLimit
	if has.Memory == want.Memory && has.CPUQuota == want.CPUQuota && samePIDs {
		return nil
	}
	updated, err := p.api.ContainerUpdate(ctx, c.ID, container.UpdateConfig{Resources: want})
	if err = p.failed("change the container's limits", err); err != nil {
		return errs.Unavailable.Errorf("%w; stop the sandbox if it uses more than the new limit, or else change resources back or remove the sandbox", err)
	}
	return checkWarnings(updated.Warnings)
}

// pidLimitError gives an error if a container has no PIDs left for a relay, which then dies in one of many ways.
func (p *Provider) pidLimitError(ctx context.Context, id string) error {
	answer, err := p.api.ContainerStatsOneShot(ctx, id)
	if err != nil {
		return nil //nolint:nilerr // No cause is known.
	}
	defer answer.Body.Close()
	var stats container.StatsResponse
	_ = json.NewDecoder(answer.Body).Decode(&stats) // A failure leaves the limit at zero.
	if pids := stats.PidsStats; pids.Limit > 0 && pids.Current+relayPIDs > pids.Limit {
		return errs.LimitExceeded.Errorf("the sandbox is at its PID limit of %d, so no other server or command can connect to it; "+
			"raise resources.pids, or end its processes with `sandbox-mcp stop`", pids.Limit)
	}
	return nil
}
