package service

import (
	"cmp"
	"context"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/workspace"
)

// What a result may take of [Options.Memory], with the copies that are made until it is sent.
const (
	readMemory       = 16 << 20 // an image
	searchMemory     = 2 << 20
	diffMemory       = 2 * maxPatchAhead
	checkpointMemory = 16 << 10 // for each one in a history
	artifactMemory   = 4        // for each byte, of a note too
)

// historyMemory is what a list of that many checkpoints may take.
func historyMemory(limit int) int64 {
	return int64(limit)*checkpointMemory + min(int64(limit)*workspace.MaxNote, maxRemoteText)*artifactMemory
}

// reserve waits until there is memory for the call's result. The call must hold no lock, and afterwards must not wait
// for a sandbox's. A run that is repeated keeps what it has.
func (c *allowedCall) reserve(ctx context.Context, bytes int64) (err error) {
	if c.releaseResult == nil {
		c.releaseResult, err = budget.Take(ctx, budget.Result, bytes)
	}
	return err
}

// unreserve gives back what reserve took, for a call that has no result yet and must wait for its sandbox.
func (c *allowedCall) unreserve() {
	if c.releaseResult != nil {
		c.releaseResult()
		c.releaseResult = nil
	}
}

// releaseMemory gives back what reserve took, once the result is sent.
func (c *allowedCall) releaseMemory() {
	switch {
	case c.releaseResult == nil:
	case c.caller.Answered == nil:
		c.releaseResult()
	default:
		context.AfterFunc(c.caller.Answered, c.releaseResult)
	}
}

// KernelLimitsMemory tries whether a cgroup would hold a tenant's native sandbox to its memory. It also reports true if
// no pool is native, or if the trial cannot run, since a first call then reports why.
func (s *Service) KernelLimitsMemory(ctx context.Context, loaded *config.Loaded) bool {
	pools := loaded.Config.Pools
	if len(pools) == 0 {
		pools = []config.Pool{{}}
	}
	for _, pool := range pools {
		if name := cmp.Or(pool.Provider, loaded.Config.Provider); name == config.ProviderNative || name == config.ProviderAuto {
			p := native.New(native.Options{StateDir: loaded.Places.StateDir, Binary: s.options.Binary})
			found, err := p.Inspect(ctx, "", provider.Resources{Memory: int64(loaded.Config.Resources.ForTenant().Memory)})
			_ = p.Close() // It has no sandbox left.
			return err != nil || found.Limits.Memory > 0
		}
	}
	return true
}
