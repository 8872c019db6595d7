package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/record"
)

const (
	// pruneEvery is how often a timer's clean-up prunes histories.
	pruneEvery = 10 * time.Minute
	// keepRecent is how many checkpoints pruning leaves whatever their age and size.
	keepRecent = 20
	// cloneLife is the age at which a clone can only be that of a process that died.
	cloneLife = 24 * time.Hour
)

// CleanUpOptions steer [Manager.CleanUp].
type CleanUpOptions struct {
	DryRun bool
	Timer  bool // it comes often, so it prunes only now and then, and looks for no lost environments
}

// Cleaned says what a clean-up did, or would do.
type Cleaned struct {
	Stopped, Removed []Info
	Pruned           int      // checkpoints
	Notes            []string // what could not be done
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

// CleanUp applies the lifecycles of all sandboxes in the store, of every project and tenant, and prunes
// old checkpoints. What it removes keeps its history. A sandbox that cannot be saved is kept.
func (m *Manager) CleanUp(ctx context.Context, cfg *config.Loaded, options CleanUpOptions) (Cleaned, error) {
	c := &cleaner{Manager: m, cfg: cfg, dryRun: options.DryRun, census: m.census()}
	if !options.Timer && !options.DryRun {
		if err := m.recoverAll(ctx, cfg, c.census); err != nil {
			return Cleaned{}, err
		}
	}
	all, err := m.entries().ListAll(ctx)
	if err != nil {
		return Cleaned{}, err
	}
	m.mu.Lock()
	prune := !options.DryRun && (!options.Timer || m.options.Now().Sub(m.pruned) > pruneEvery)
	if prune {
		m.pruned = m.options.Now()
	}
	m.mu.Unlock()
	known := cfg.Places.KnownProjects()
	for _, e := range all {
		err := c.tend(ctx, e)
		if prune && e.Scope == scopeOf(cfg) {
			rule := checkpoint.PruneRule{MaxAge: cfg.Config.Store.KeepFor, MaxBytes: int64(cfg.Config.Store.MaxSize), KeepRecent: keepRecent}
			dropped, errPrune := m.history(e.identity).Prune(ctx, rule)
			c.Pruned, err = c.Pruned+len(dropped), errors.Join(err, errPrune)
		}
		if ctx.Err() != nil {
			return c.Cleaned, ctx.Err()
		}
		if note := e.lostFolder(known); note != "" && !options.Timer {
			c.Notes = append(c.Notes, note)
		}
		if err != nil {
			c.Notes = append(c.Notes, fmt.Sprintf("The sandbox %q was left as it is: %v", e.Name, err))
		}
	}
	if prune {
		removeOldClones(cfg)
	}
	return c.Cleaned, nil
}

func removeOldClones(cfg *config.Loaded) {
	clones, _ := os.ReadDir(clonesFolder(cfg)) // Mostly there is no such folder.
	for _, clone := range clones {
		if info, err := clone.Info(); err == nil && time.Since(info.ModTime()) > cloneLife {
			_ = os.RemoveAll(filepath.Join(clonesFolder(cfg), clone.Name())) // The next clean-up tries again.
		}
	}
}

type cleaner struct {
	*Manager
	Cleaned
	cfg    *config.Loaded
	dryRun bool
	census *census
}

// due says whether a sandbox has been idle for too long, or has lived for too long.
func (e entry) due(now time.Time) (idle, old bool) {
	if e.Phase != ready || e.Lifecycle == config.LifecyclePersistent {
		return false, false
	}
	return e.IdleTimeout > 0 && now.Sub(e.UsedAt) >= e.IdleTimeout,
		e.Lifecycle == config.LifecycleLongRunning && e.MaxLifetime > 0 && now.Sub(e.CreatedAt) >= e.MaxLifetime
}

func (c *cleaner) tend(ctx context.Context, seen entry) error {
	c.mu.Lock()
	connected := c.boxes[seen.identity] != nil
	c.mu.Unlock()
	// If this process is killed, the record must know how lately its sandboxes were used.
	if connected && seen.Phase == ready {
		_, _ = c.heartbeat(ctx, &seen) // One that matters is repeated below.
	}
	if idle, old := seen.due(c.options.Now()); !idle && !old && seen.Phase != making && !seen.DeleteWhenUnused {
		return nil
	}
	unlock, err := c.options.Store.Records().TryLock(ctx, seen.lockName(), record.Exclusive)
	if unlock == nil {
		return err
	}
	defer unlock()
	e, err := c.get(ctx, seen.identity)
	switch {
	case err != nil || e == nil:
		return err
	case e.Phase == making:
		return c.retireOne(ctx, *e)
	case e.DeleteWhenUnused && !c.dryRun:
		if gone, err := c.removeIfUnused(ctx, c.cfg, *e); gone || err != nil {
			if err == nil {
				c.Removed = append(c.Removed, e.info())
			}
			return err
		}
	}
	return c.expire(ctx, *e)
}

func (c *cleaner) expire(ctx context.Context, e entry) error {
	running, err := c.census.running(ctx, e)
	if err == nil && running {
		if _, err = c.heartbeat(ctx, &e); errors.Is(err, provider.ErrStopped) {
			running, err = false, nil
		}
	}
	switch idle, old := e.due(c.options.Now()); {
	case err != nil:
		return err
	case old || idle && e.Lifecycle != config.LifecycleLongRunning:
		return c.retireOne(ctx, e)
	case !idle || !running:
		return nil
	case !c.dryRun:
		if err := c.halt(ctx, e); err != nil {
			return err
		}
	}
	c.Stopped = append(c.Stopped, e.info())
	return nil
}

func (c *cleaner) retireOne(ctx context.Context, e entry) error {
	if !c.dryRun {
		if err := c.evict(ctx, e); err != nil {
			return err
		}
		c.announceRemoval(ctx, c.cfg, e)
	}
	c.Removed = append(c.Removed, e.info())
	return nil
}
