package sandbox

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	recordstore "sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
)

// DefaultPool is the name of the one pool that there is if the configuration names none.
const DefaultPool = "default"

func poolsOf(cfg *config.Loaded) []config.Pool {
	pools := slices.Clone(cfg.Config.Pools)
	if len(pools) == 0 {
		pools = []config.Pool{{Name: DefaultPool}}
	}
	for i := range pools {
		pools[i].Provider = cmp.Or(pools[i].Provider, cfg.Config.Provider)
	}
	return pools
}

// findPool returns the default pool for an empty name.
func findPool(cfg *config.Loaded, name string) (config.Pool, error) {
	var names []string
	for _, pool := range poolsOf(cfg) {
		if name == "" || name == pool.Name {
			return pool, nil
		}
		names = append(names, pool.Name)
	}
	return config.Pool{}, errs.NotFound.Errorf("there is no pool %q; the pools are %s", name, strings.Join(names, ", "))
}

// chooseAuto returns the name of the first candidate for provider: auto that works here.
func (es *engines) chooseAuto(ctx context.Context, cfg *config.Loaded, pool config.Pool) (string, error) {
	var reasons []string
	for _, kind := range es.kinds {
		if !kind.Properties.Auto {
			continue
		}
		pool.Provider = kind.Name
		p, err := es.open(es.ofPool(cfg, pool))
		if err == nil {
			err = p.Check(ctx, provider.Spec{Image: cfg.Config.Image})
		}
		if err == nil {
			return kind.Name, nil
		}
		reasons = append(reasons, kind.Name+": "+err.Error())
	}
	return "", errs.Unavailable.Errorf("no provider can isolate a sandbox here, so nothing was run.\n%s", strings.Join(reasons, "\n"))
}

// inSomePool reports whether a pool of the configuration still leads to a sandbox's engine.
func (es *engines) inSomePool(cfg *config.Loaded, r record) bool {
	return slices.ContainsFunc(poolsOf(cfg), func(pool config.Pool) bool {
		if pool.Provider == config.ProviderAuto && r.Auto {
			pool.Provider = r.Engine.Provider
		}
		return es.ofPool(cfg, pool) == r.Engine
	})
}

// A Pool is a named place to run sandboxes, with how many it holds, of every project and tenant.
type Pool struct {
	config.Pool
	Sandboxes int
}

// Pools lists the pools, the default first. It connects to none.
func (rd *Reader) Pools(ctx context.Context, cfg *config.Loaded) ([]Pool, error) {
	all, err := rd.records.table().ListAll(ctx)
	if err != nil {
		return nil, err
	}
	var pools []Pool
	for _, pool := range poolsOf(cfg) {
		total, _ := countInPool(all, pool.Name, identity{})
		pools = append(pools, Pool{pool, total})
	}
	return pools, nil
}

// countInPool counts the environments in a pool, leaving out one sandbox, and how many of them its tenant has.
func countInPool(all []record, pool string, except identity) (total, ofTenant int) {
	for _, r := range all {
		if r.Pool == pool && r.Phase != evicted && r.identity != except {
			total++
			if r.Tenant == except.Tenant {
				ofTenant++
			}
		}
	}
	return total, ofTenant
}

// reserve writes the record of an environment that is about to be made, if its tenant and its pool have room.
func (rs records) reserve(ctx context.Context, cfg *config.Loaded, r record) error {
	pool, err := findPool(cfg, r.Pool)
	if err != nil {
		return err
	}
	admitted, err := rs.admitSandbox(ctx, cfg, r.identity)
	if err != nil {
		return err
	}
	defer admitted()
	if pool.MaxTotal == 0 && pool.MaxPerUser == 0 {
		return rs.put(ctx, r)
	}
	unlock, err := rs.store.Records().Lock(ctx, "pool/"+pool.Name, recordstore.Exclusive)
	if err != nil {
		return err
	}
	defer unlock()
	all, err := rs.table().ListAll(ctx)
	if err != nil {
		return err
	}
	switch total, ofTenant := countInPool(all, pool.Name, r.identity); {
	case pool.MaxTotal > 0 && total >= pool.MaxTotal:
		return errs.LimitExceeded.Errorf("the pool %q is full (max_total is %d, over all projects); destroy a sandbox, or choose another pool", pool.Name, pool.MaxTotal)
	case pool.MaxPerUser > 0 && ofTenant >= pool.MaxPerUser:
		return errs.LimitExceeded.Errorf("you have all the sandboxes that the pool %q allows (max_per_user is %d); destroy one, or choose another pool", pool.Name, pool.MaxPerUser)
	}
	return rs.put(ctx, r)
}

// askTimeout bounds a question to an engine or a guest, so that one which hangs does not stop the others.
const askTimeout = 10 * time.Second

// errEnvironmentGone is wrapped by the error for an environment that its provider no longer has.
var errEnvironmentGone = errors.New("the environment is gone")

// engines keeps one open provider for each engine.
type engines struct {
	kinds provider.Kinds
	host  provider.Host

	mu     sync.Mutex
	opened map[provider.Engine]provider.Provider
}

func (es *engines) properties(engine provider.Engine) provider.Properties {
	return es.kinds.Get(engine.Provider).PropertiesOf(engine)
}

// open returns an engine's provider. After a failure, the next call tries again.
func (es *engines) open(engine provider.Engine) (provider.Provider, error) {
	es.mu.Lock()
	defer es.mu.Unlock()
	if p := es.opened[engine]; p != nil {
		return p, nil
	}
	p, err := es.kinds.Get(engine.Provider).Open(engine, es.host)
	if err != nil {
		return nil, err
	}
	es.opened[engine] = p
	return p, nil
}

func (es *engines) close() (err error) {
	es.mu.Lock()
	defer es.mu.Unlock()
	for _, p := range es.opened {
		err = errors.Join(err, p.Close())
	}
	clear(es.opened)
	return err
}

// ofPool returns a pool's engine. If the pool gives no address, the engine has the one that this process finds.
func (es *engines) ofPool(cfg *config.Loaded, pool config.Pool) provider.Engine {
	kind := es.kinds.Get(pool.Provider)
	engine := kind.EngineAt(&cfg.Config, pool.Address)
	if kind.Engine == nil || engine.Address != "" {
		return engine
	}
	p, err := es.open(engine)
	if err != nil {
		return engine // Its first use reports the failure.
	}
	engine.Address = p.Address()
	es.mu.Lock()
	defer es.mu.Unlock()
	if es.opened[engine] == nil {
		es.opened[engine] = p // This provider's errors say where the address came from.
	}
	return engine
}

// dial opens a session with a guest, which it starts unless the spec says not to.
func (es *engines) dial(ctx context.Context, engine provider.Engine, spec provider.Spec) (*wire.Session, wire.GuestInfo, error) {
	var info wire.GuestInfo
	p, err := es.open(engine)
	if err != nil {
		return nil, info, err
	}
	// A guest may be just exiting, or be left over from another version.
	for retries := 2; ; retries-- {
		stream, err := p.Connect(ctx, spec)
		if errors.Is(err, errs.NotFound) {
			return nil, info, errs.Unavailable.Errorf("%w: %s", errEnvironmentGone, err.Error())
		}
		if err != nil {
			return nil, info, err
		}
		session, err := es.openSession(ctx, engine, p, spec, stream)
		if err == nil {
			if info, err = wire.Info.Call(ctx, session, wire.None{}); err == nil {
				return session, info, nil
			}
			_ = session.Close() // The first error is the one to report.
		}
		if retries == 0 || ctx.Err() != nil || errors.Is(err, wire.ErrVersion) {
			return nil, info, err
		}
	}
}

// A listing asks each engine for its environments at most once, and keeps the answer or the failure.
// It serves one operation, and is not safe for parallel use.
type listing struct {
	engines *engines
	found   map[provider.Engine][]provider.Environment
	failed  map[provider.Engine]error
}

func (es *engines) newListing() *listing {
	return &listing{es, map[provider.Engine][]provider.Environment{}, map[provider.Engine]error{}}
}

func (l *listing) environments(ctx context.Context, engine provider.Engine) ([]provider.Environment, error) {
	if _, asked := l.failed[engine]; !asked {
		ctx, cancel := context.WithTimeout(ctx, askTimeout)
		defer cancel()
		p, err := l.engines.open(engine)
		if err == nil {
			l.found[engine], err = p.List(ctx)
		}
		l.failed[engine] = err
	}
	return l.found[engine], l.failed[engine]
}

func (l *listing) running(ctx context.Context, r record) (bool, error) {
	all, err := l.environments(ctx, r.Engine)
	return slices.ContainsFunc(all, func(env provider.Environment) bool { return env.ID == r.Key && env.Running }), err
}
