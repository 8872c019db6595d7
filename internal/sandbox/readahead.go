package sandbox

import (
	"context"
	"runtime"
	"sync/atomic"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/foreign"
	"sandbox-mcp/internal/workspace"
)

// A readAhead reads the project for a new sandbox while its environment is being made elsewhere, which is mostly
// waiting. It has to guess the environment's system. Its methods accept nil.
type readAhead struct {
	cancel  context.CancelFunc
	done    chan struct{}
	awaited atomic.Bool // until then, the progress is the environment's

	// These are set once searched is closed. Found is nil after a failure.
	searched    chan struct{}
	otherSystem bool
	found       *foreign.Found

	// These are set once it is done. Seed is nil after any failure, which the usual way meets again.
	rules folder.Rules
	seed  *workspace.Seed
}

// startReadAhead returns nil unless the sandbox is likely to be filled from the project, through its guest.
func (m *Manager) startReadAhead(ctx context.Context, req request, r record) *readAhead {
	copiesProject := r.Project != "" && r.Bind == "" && !r.needsView() && r.Tenant == "" && req.cfg.Config.Workspace.Source.Git == ""
	if !copiesProject || req.parent != nil || m.engines.properties(r.Engine).OnHost {
		return nil
	}
	a := &readAhead{done: make(chan struct{}), searched: make(chan struct{}), otherSystem: m.options.System != "linux/"+runtime.GOARCH}
	ctx, a.cancel = context.WithCancel(ctx)
	go func() {
		defer close(a.done)
		if git, err := m.Projects.gitSettings(ctx, req.cfg, r.Tenant); err == nil {
			if found, err := foreign.Find(ctx, r.Project, foreign.Options{OtherSystem: a.otherSystem, Ignore: git.Ignore, Exclude: r.Exclude}); err == nil {
				a.found = &found
			}
		}
		close(a.searched)
		if a.found == nil {
			return
		}
		r.Foreign = &leftOut{a.found.Patterns}
		seed, err := m.seed(ctx, req, r, &source{manager: m, cfg: req.cfg}, func(step string, done, total int64) {
			if a.awaited.Load() {
				progressOf(ctx)(step, done, total)
			}
		})
		if err == nil {
			a.rules, a.seed = r.rules(), seed
		}
	}()
	return a
}

// findForeign is [foreign.Find], which need not search again if the guess was right.
func (a *readAhead) findForeign(ctx context.Context, project string, options foreign.Options) (foreign.Found, error) {
	if a != nil && a.otherSystem == options.OtherSystem {
		defer context.AfterFunc(ctx, a.cancel)()
		if <-a.searched; a.found != nil {
			return *a.found, nil
		}
	}
	return foreign.Find(ctx, project, options)
}

// take returns the seed if the guess led to these rules, and otherwise nil. The caller must close it.
func (a *readAhead) take(ctx context.Context, rules folder.Rules) (seed *workspace.Seed) {
	if a == nil {
		return nil
	}
	a.awaited.Store(true)
	defer context.AfterFunc(ctx, a.cancel)()
	<-a.done
	if a.seed != nil && a.seed.First() && a.rules.Equal(rules) {
		seed, a.seed = a.seed, nil
	}
	return seed
}

func (a *readAhead) close() {
	if a == nil {
		return
	}
	a.cancel()
	<-a.done
	if a.seed != nil {
		a.seed.Close()
	}
}
