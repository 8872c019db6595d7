package sandbox

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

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

func newEngines(kinds provider.Kinds, host provider.Host) *engines {
	return &engines{kinds: kinds, host: host, opened: map[provider.Engine]provider.Provider{}}
}

func (es *engines) properties(engine provider.Engine) provider.Properties {
	return es.kinds.Get(engine.Provider).Properties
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
		session, err := wire.Connect(ctx, stream)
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
