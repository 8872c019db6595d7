package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/budget"
)

const (
	// pruneEvery is how often a timer's clean-up prunes histories.
	pruneEvery = 10 * time.Minute
	// keepRecent is how many checkpoints pruning leaves whatever their age and size.
	keepRecent = 20
	// maxCloneAge is the age at which a clone can only be that of a process that died.
	maxCloneAge = 24 * time.Hour
)

// CleanUpOptions steer [Cleaner.CleanUp].
type CleanUpOptions struct {
	DryRun bool
	Timer  bool // it comes often, so it prunes only now and then, and looks for no lost environments or leftovers
}

// Cleaned says what a clean-up did, or would do.
type Cleaned struct {
	Stopped    []Info
	Removed    []Info   // evicted or destroyed
	Destroyed  []Info   // those of Removed whose history went too
	Pruned     int      // checkpoints
	SpareBytes int64    // of the copies that were kept for forks
	Notes      []string // what could not be done, and what became of leftovers
}

// CleanUpInterval says how often a server should clean up under a configuration.
func CleanUpInterval(cfg *config.Loaded) time.Duration {
	interval := time.Minute
	for _, limit := range []time.Duration{cfg.Config.Lifecycle.IdleTimeout, cfg.Config.Lifecycle.MaxLifetime} {
		if limit > 0 {
			interval = min(interval, limit/2)
		}
	}
	return max(interval, time.Second)
}

// A cleanUpStep is what clean-up does with one sandbox.
type cleanUpStep string

const (
	stepKeep    cleanUpStep = "keep"
	stepStop    cleanUpStep = "stop"
	stepEvict   cleanUpStep = "evict"
	stepDestroy cleanUpStep = "destroy"
)

// usage is what clean-up must know of a sandbox besides its record.
type usage struct {
	running bool // its environment runs
	unused  bool // no process is connected to it
}

// planCleanUp decides what a sandbox's lifecycle asks for. It holds for one whose lock is free.
func planCleanUp(r record, use usage, now time.Time) cleanUpStep {
	idle := r.IdleTimeout > 0 && now.Sub(r.UsedAt) >= r.IdleTimeout
	tooOld := r.MaxLifetime > 0 && now.Sub(r.CreatedAt) >= r.MaxLifetime
	longRunning := r.Lifecycle == config.LifecycleLongRunning
	switch {
	case r.Phase == making: // The process that was making it has died.
		return stepEvict
	case r.DeleteWhenUnused && use.unused:
		return stepDestroy
	case r.Phase != ready, r.Lifecycle == config.LifecyclePersistent:
		return stepKeep
	case longRunning && tooOld, !longRunning && idle:
		return stepEvict
	case idle && use.running:
		return stepStop
	}
	return stepKeep
}

// A Cleaner stops, evicts and destroys sandboxes as their lifecycles say.
type Cleaner struct {
	records     records
	engines     *engines
	connections *connections
	owner       *owner
	reader      *Reader
	teardown    *teardown
	memory      *budget.Memory
	now         func() time.Time

	pruning pruneSchedule
}

func (c *Cleaned) add(step cleanUpStep, info Info) {
	if step == stepStop {
		c.Stopped = append(c.Stopped, info)
		return
	}
	c.Removed = append(c.Removed, info)
	if step == stepDestroy {
		c.Destroyed = append(c.Destroyed, info)
	}
}

// CleanUp applies the lifecycles of all sandboxes in the store, of every project and tenant, and prunes
// old checkpoints. A sandbox that cannot be saved is kept.
func (cl *Cleaner) CleanUp(ctx context.Context, cfg *config.Loaded, options CleanUpOptions) (cleaned Cleaned, _ error) {
	if !options.Timer {
		cleaned.SpareBytes = sparesDiskUse(ctx, cfg)
	}
	if !options.DryRun {
		sweepSpares(cfg, !options.Timer)
	}
	list := cl.engines.newListing()
	if !options.Timer && !options.DryRun {
		if err := cl.owner.recoverAllRecords(ctx, cfg, list); err != nil {
			return cleaned, err
		}
	}
	if options.Timer {
		cl.owner.warnOfCopy(ctx)
	} else {
		cleaned.Notes = cl.owner.notes(ctx, cfg, list)
		collected, err := cl.collectLeftovers(ctx, list, options.DryRun)
		if err != nil {
			return cleaned, err
		}
		cleaned.Notes = append(cleaned.Notes, collected...)
	}
	all, err := cl.records.table().ListAll(ctx)
	if err != nil {
		return cleaned, err
	}
	prune := !options.DryRun && cl.pruning.due(cl.now(), !options.Timer)
	rule := checkpoint.PruneRule{MaxAge: cfg.Config.Store.KeepFor, MaxBytes: int64(cfg.Config.Store.MaxSize), KeepRecent: keepRecent}
	known := cfg.Places.KnownProjects()

	for _, r := range all {
		step, err := cl.cleanUpSandbox(cl.memory.For(ctx, r.Tenant), cfg, &r, list, options.DryRun)
		if err == nil && step != stepKeep {
			cleaned.add(step, cl.engines.info(r))
		}
		if prune && r.Scope == Scope(cfg) {
			dropped, errPrune := cl.records.history(r.identity).Prune(ctx, rule)
			cleaned.Pruned, err = cleaned.Pruned+len(dropped), errors.Join(err, errPrune)
		}
		if ctx.Err() != nil {
			return cleaned, ctx.Err()
		}
		if note := r.lostFolderNote(known); note != "" && !options.Timer {
			cleaned.Notes = append(cleaned.Notes, note)
		}
		if err != nil {
			cleaned.Notes = append(cleaned.Notes, fmt.Sprintf("The sandbox %q was left as it is: %v", r.Name, err))
		}
	}
	if prune {
		deleteOldClones(cfg)
	}
	return cleaned, nil
}

// cleanUpSandbox plans and takes the step for one sandbox, and brings r up to date. It passes over a sandbox
// whose lock is held.
func (cl *Cleaner) cleanUpSandbox(ctx context.Context, cfg *config.Loaded, r *record, list *listing, dryRun bool) (cleanUpStep, error) {
	// If this process is killed, the record must say how lately its sandboxes were used.
	if conn, _ := cl.connections.get(r.identity); conn != nil && r.Phase == ready {
		_, _ = cl.reader.heartbeat(ctx, r) // If the answer matters, it is asked for again below.
	}
	// Most sandboxes are kept whatever their usage, and need neither a lock nor a question to their engine.
	if planCleanUp(*r, usage{running: true, unused: true}, cl.now()) == stepKeep {
		return stepKeep, nil
	}
	unlock, err := cl.records.tryLock(ctx, sandboxLock, r.identity)
	if unlock == nil {
		return stepKeep, err
	}
	defer unlock()
	current, err := cl.records.get(ctx, r.identity)
	if err != nil || current == nil {
		return stepKeep, err
	}
	*r = *current
	use, err := cl.usageOf(ctx, r, list)
	if err != nil {
		return stepKeep, err
	}

	step := planCleanUp(*r, use, cl.now())
	switch {
	case dryRun:
	case step == stepStop:
		err = cl.teardown.stop(ctx, *r)
	case step == stepEvict:
		err = cl.teardown.evictAndAnnounce(ctx, cfg, *r)
	case step == stepDestroy:
		err = cl.teardown.destroy(ctx, cfg, *r)
	}
	return step, err
}

// usageOf asks only as much as [planCleanUp] needs. What a running guest is doing counts as use, and moves r.UsedAt on.
func (cl *Cleaner) usageOf(ctx context.Context, r *record, list *listing) (usage, error) {
	if r.Phase == making {
		return usage{}, nil
	}
	if r.DeleteWhenUnused {
		if held, err := cl.records.isHeld(ctx, usersLock, r.identity); err != nil || !held {
			return usage{unused: !held}, err
		}
	}
	running, err := list.running(ctx, *r)
	if err != nil || !running {
		return usage{}, err
	}
	if _, err = cl.reader.heartbeat(ctx, r); errors.Is(err, provider.ErrStopped) {
		return usage{}, nil
	}
	// It cannot say what it is doing, and must not stay for ever.
	if cl.records.isLeftByOtherVersion(ctx, *r, err) {
		err = nil
	}
	return usage{running: true}, err
}

// A pruneSchedule knows when histories were last pruned.
type pruneSchedule struct {
	mu   sync.Mutex
	last time.Time
}

// due reports whether to prune now, and if so counts that as done.
func (s *pruneSchedule) due(now time.Time, force bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !force && now.Sub(s.last) <= pruneEvery {
		return false
	}
	s.last = now
	return true
}

func deleteOldClones(cfg *config.Loaded) {
	clones, _ := os.ReadDir(clonesFolder(cfg)) // Mostly there is no such folder.
	for _, clone := range clones {
		if info, err := clone.Info(); err == nil && time.Since(info.ModTime()) > maxCloneAge {
			_ = os.RemoveAll(filepath.Join(clonesFolder(cfg), clone.Name())) // The next clean-up tries again.
		}
	}
}
