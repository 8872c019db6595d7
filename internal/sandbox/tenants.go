package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/checkpoint"
	recordstore "sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

// A tenant has a limited number of sandboxes, and each of those has limited memory, processes and disk. So only that
// number and the size of the stored history are shared between replicas, and both are read from the store.

// admitSandbox refuses a new sandbox of a tenant that has all that it may. One that has a record is always admitted, so
// that the work in an evicted sandbox can be reached. The caller writes the record, and then calls unlock.
func (rs records) admitSandbox(ctx context.Context, cfg *config.Loaded, id identity) (unlock func(), _ error) {
	if id.Tenant == "" {
		return func() {}, nil
	}
	unlock, err := rs.store.Records().Lock(ctx, "tenant/"+id.Tenant, recordstore.Exclusive)
	if err != nil {
		return nil, err
	}
	all, err := rs.table().List(ctx, id.Tenant, id.Scope+"/")
	if names, most := namesOf(all), cfg.Config.Tenants.Sandboxes(); err == nil && len(names) >= most && !slices.Contains(names, id.Name) {
		err = errs.LimitExceeded.Errorf("you have all the sandboxes that this server allows (tenants.max_sandboxes is %d): %s. Use one of those, or destroy one. "+destroyRemedy,
			most, text.Some(names, 2*config.DefaultTenantSandboxes))
	}
	if err != nil {
		unlock()
		return nil, err
	}
	return unlock, nil
}

const destroyRemedy = "Take its work out with diff first; after a restore of base, destroy needs no approval"

// quotaOf returns the limits that a sandbox's guest enforces.
func (es *engines) quotaOf(cfg *config.Loaded, r record) wire.Quota {
	asked, properties := cfg.Config.Resources, es.properties(r.Engine)
	switch {
	case properties.Unisolated:
		return wire.Quota{}
	case r.Tenant == "":
		return wire.Quota{Disk: int64(asked.Disk)}
	}
	limits := asked.ForTenant()
	quota := wire.Quota{Memory: int64(limits.Memory), Disk: int64(limits.Disk)}
	if !properties.Hosted { // A hosted environment has its machine to itself.
		quota.Sandboxes, quota.ShareDisk = int64(cfg.Config.Tenants.Sandboxes()), asked.Disk == 0
	}
	return quota
}

// setQuota gives the guest the limits of the present configuration. The sandbox's lock is held.
func (c *Conn) setQuota(ctx context.Context) error {
	want := c.manager.engines.quotaOf(c.Config(), c.record)
	if want == c.quota {
		return nil
	}
	_, err := wire.SetQuota.Call(ctx, c.Session, want)
	if err == nil {
		c.quota = want
	}
	return err
}

const (
	// historyDiskShare is the part of the state folder's disk that a tenant's history may take by default.
	historyDiskShare = 10
	// historyMaxAge is how long a measured size is relied on, since other replicas add to it too.
	historyMaxAge = 5 * time.Second
	// trimDelay lets the checkpoint that asked for a trim end first. The pause after a trim is trimPause times its length.
	trimDelay = time.Second
	trimPause = 10
	// trimTimeout is how long a destroy waits for its room to be freed.
	trimTimeout = 30 * time.Second
)

// MaxHistory returns how many bytes a tenant may have in the store.
func MaxHistory(cfg *config.Loaded) int64 {
	if asked := cfg.Config.Tenants.MaxHistory; asked > 0 {
		return int64(asked)
	}
	limit := int64(config.DefaultTenantHistory)
	var disk unix.Statfs_t
	if cfg.Config.Store.Blobs == "" && unix.Statfs(cfg.Places.StateDir, &disk) == nil && disk.Blocks > 0 {
		limit = min(limit, int64(disk.Blocks*uint64(disk.Bsize))/historyDiskShare)
	}
	return limit
}

func nearlyFull(size, limit int64) bool { return size >= limit/5*4 }

// A historySize is what this process knows of the size of one tenant's history.
type historySize struct {
	mu       sync.Mutex
	bytes    int64 // as measured, plus what was admitted since
	measured time.Time
	trimming bool
}

// historyLimits keeps each tenant's history within its limit.
type historyLimits struct {
	store   Store
	records records
	config  func() (*config.Loaded, error) // nil sets no limit
	tasks   *tasks
	log     *slog.Logger

	sizes sync.Map // of *historySize, by tenant
}

// admitter returns the [workspace.Admit] of a tenant, or nil if it has no limit.
//
// Past the limit, small checkpoints go on up to twice the limit. So do large ones that protect work which is about to be
// replaced, and those that are both go on up to three times. What is refused stays in the workspace.
func (hl *historyLimits) admitter(tenant string) workspace.Admit {
	if tenant == "" || hl.config == nil {
		return nil
	}
	found, _ := hl.sizes.LoadOrStore(tenant, &historySize{})
	h := found.(*historySize)
	return func(ctx context.Context, bytes int64, essential bool) error {
		cfg, err := hl.config()
		if err != nil {
			return err
		}
		limit := MaxHistory(cfg)
		ceiling := limit
		if essential {
			ceiling += limit
		}
		if bytes <= workspace.SmallCheckpoint {
			ceiling += limit
		}

		h.mu.Lock()
		defer h.mu.Unlock()
		if bytes > workspace.SmallCheckpoint || h.bytes >= ceiling || time.Since(h.measured) > historyMaxAge {
			size, err := hl.store.Checkpoints(tenant).Size(ctx)
			if err != nil {
				return err
			}
			h.bytes, h.measured = size, time.Now()
		}
		if nearlyFull(h.bytes, limit) && !h.trimming {
			h.trimming = true
			_, _ = hl.tasks.start(context.Background(), func(ctx context.Context) { hl.trimSoon(ctx, cfg, tenant, h) }) // It fails only as the process ends.
		}
		if h.bytes >= ceiling {
			return errs.LimitExceeded.Errorf("your history takes %s, and this server allows %s (tenants.max_history). The files are still in the sandbox, and diff shows them. "+
				"To get below the limit, delete large new files, and destroy sandboxes that you no longer need. To drop a sandbox's snapshots and older checkpoints, "+
				"fork it and destroy the original", text.Size(h.bytes), text.Size(limit))
		}
		h.bytes += bytes
		return nil
	}
}

func (hl *historyLimits) trimSoon(ctx context.Context, cfg *config.Loaded, tenant string, h *historySize) {
	_ = poll.Sleep(ctx, trimDelay) // The next step sees that ctx has ended.
	began := time.Now()
	hl.trim(ctx, cfg, tenant)
	_ = poll.Sleep(ctx, trimPause*time.Since(began)) // As above.
	h.mu.Lock()
	defer h.mu.Unlock()
	h.trimming = false
}

// trim makes room for a tenant whose history is nearly full. It frees the garbage, and if that is not enough, it
// prunes the older automatic checkpoints to half of the limit. A failure only leaves less room.
func (hl *historyLimits) trim(ctx context.Context, cfg *config.Loaded, tenant string) {
	store, limit := hl.store.Checkpoints(tenant), MaxHistory(cfg)
	prune := func() error {
		all, err := hl.records.table().List(ctx, tenant, "")
		for _, r := range all {
			_, errPrune := hl.records.history(r.identity).Prune(ctx, checkpoint.PruneRule{MaxBytes: limit / int64(2*len(all)), KeepRecent: keepRecent})
			err = errors.Join(err, errPrune)
		}
		return errors.Join(err, store.Collect(ctx))
	}
	for _, step := range []func() error{func() error { return store.Collect(ctx) }, prune} {
		size, err := store.Size(ctx)
		if err == nil && nearlyFull(size, limit) {
			err = step()
		}
		if err != nil && ctx.Err() == nil {
			hl.log.Warn("could not make room in a tenant's history", "tenant", tenant, "error", err)
		}
	}
}

// trimAfterDestroy frees at once the room that a tenant near its limit has just given up.
func (hl *historyLimits) trimAfterDestroy(ctx context.Context, cfg *config.Loaded, tenant string) {
	if tenant != "" {
		ctx, cancel := context.WithTimeout(ctx, trimTimeout)
		defer cancel()
		hl.trim(ctx, cfg, tenant)
	}
}
