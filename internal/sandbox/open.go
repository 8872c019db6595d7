package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// A need says what a call expects of a name.
type need int

const (
	existing need = iota
	either
	fresh
)

// An order asks for a sandbox.
type order struct {
	cfg      *config.Loaded
	id       identity
	need     need
	choices  Choices
	template *workspace.Template
	fork     func(ctx context.Context) error // starts the history of a fresh one; may be nil
}

// Open connects to a sandbox, starting or rebuilding it as needed. An unknown one is errs.NotFound.
// While its connection lives this costs next to nothing, so call it for each operation.
func (m *Manager) Open(ctx context.Context, cfg *config.Loaded, ref Ref) (*Conn, error) {
	return m.request(ctx, ref, order{cfg: cfg, need: existing})
}

// Ensure is Open, except that it creates a sandbox that is unknown.
func (m *Manager) Ensure(ctx context.Context, cfg *config.Loaded, ref Ref) (*Conn, error) {
	return m.request(ctx, ref, order{cfg: cfg, need: either})
}

// Create makes a sandbox from the source. With no name it makes one up. One that exists is errs.Conflict.
func (m *Manager) Create(ctx context.Context, cfg *config.Loaded, ref Ref, choices Choices) (*Conn, error) {
	if err := choices.check(); err != nil {
		return nil, err
	}
	if ref.Name == "" {
		ref.Name = madeUpName()
	}
	return m.request(ctx, ref, order{cfg: cfg, need: fresh, choices: choices})
}

func madeUpName() string { return "box-" + strings.ToLower(rand.Text()[:6]) }

// Fork makes the sandbox name from a checkpoint of another, or with "" from its present state. The
// choices that are zero are the other's.
func (m *Manager) Fork(ctx context.Context, cfg *config.Loaded, from *Conn, checkpoint, name string, choices Choices) (*Conn, error) {
	if name == "" {
		name = madeUpName()
	}
	if err := CheckName(name); err != nil {
		return nil, err
	}
	if err := choices.check(); err != nil {
		return nil, err
	}
	if from.entry.Strategy != config.StrategyCopyOnWrite {
		return nil, errs.InvalidArgument.Errorf("a sandbox of the strategy %s cannot be forked; use copy_on_write", from.entry.Strategy)
	}
	o := order{cfg: cfg, need: fresh, choices: choices.over(from.entry.Choices)}
	if checkpoint == "" || checkpoint == workspace.NameNow {
		p, err := m.provider(from.entry.Engine)
		if err != nil {
			return nil, err
		}
		path, _ := p.Folders(from.Key)
		if checkpoint, o.template, err = from.Workspace.Template(ctx, path); err != nil {
			return nil, err
		}
	}
	o.fork = func(ctx context.Context) error { return from.Workspace.Fork(ctx, checkpoint, name, m.options.Now()) }
	return m.request(ctx, Ref{from.Tenant, name}, o)
}

func (c Choices) over(under Choices) Choices {
	if c.Pool == "" {
		c.Pool = under.Pool
	}
	if c.Image == "" && c.Pool == under.Pool {
		c.Image = under.Image
	}
	if c.Lifecycle == "" {
		c.Lifecycle = under.Lifecycle
	}
	if c.IdleTimeout == 0 {
		c.IdleTimeout = under.IdleTimeout
	}
	if c.Labels == nil {
		c.Labels = under.Labels
	}
	return c
}

// A flight is an order being carried out. It goes on when its caller gives up, so that a first copy which
// takes longer than a client waits is there for the next call.
type flight struct {
	done chan struct{}
	conn *Conn
	err  error
}

func (m *Manager) request(ctx context.Context, ref Ref, o order) (_ *Conn, err error) {
	for {
		if o.id, err = m.identify(o.cfg, ref); err != nil {
			return nil, err
		}
		m.mu.Lock()
		conn, running := m.boxes[o.id], m.flights[o.id]
		if running == nil && conn != nil && o.need != fresh && conn.Config() == o.cfg && conn.alive() && conn.protected() && conn.RestoreOnly() == nil {
			m.mu.Unlock()
			if conn.lost(ctx) {
				conn.close()
				continue
			}
			conn.touch(ctx)
			return conn, nil
		}
		if m.life.Err() != nil {
			m.mu.Unlock()
			return nil, errShuttingDown
		}
		mine := running == nil
		if mine {
			running = m.launch(ctx, o)
		}
		m.mu.Unlock()
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-running.done:
		}
		// Those who waited for a build that was ended must not start it again.
		if mine || errors.Is(running.err, errHalted) {
			return running.conn, running.err
		}
	}
}

// launch needs mu held.
func (m *Manager) launch(ctx context.Context, o order) *flight {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	f := &flight{done: make(chan struct{})}
	m.flights[o.id] = f
	m.tasks.Go(func() {
		defer cancel()
		defer context.AfterFunc(m.life, cancel)()
		// The lock is free again for the hook, which may use the sandbox through the command line.
		if f.conn, f.err = m.carryOut(ctx, o); f.err == nil && f.conn.built {
			f.conn.built = false
			m.runHook(ctx, o.cfg, o.cfg.Config.Hooks.OnReady, event{Type: "ready", Sandbox: f.conn.Name, Key: f.conn.Key})
		}
		m.mu.Lock()
		delete(m.flights, o.id)
		m.mu.Unlock()
		close(f.done)
	})
	return f
}

func (m *Manager) carryOut(ctx context.Context, o order) (*Conn, error) {
	if err := o.cfg.CheckProject(); err != nil {
		return nil, err
	}
	unlock, err := m.lock(ctx, o.id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	old, err := m.get(ctx, o.id)
	if err != nil {
		return nil, err
	}
	if taken, err := m.takenByAnotherRun(ctx, o, old); err != nil {
		return nil, err
	} else if taken {
		alias := o.id
		alias.Name = alias.Name[:min(len(alias.Name), maxName-7)] + "-" + digest(m.options.Run)[:6]
		m.mu.Lock()
		m.aliases[o.id] = alias
		m.mu.Unlock()
		o.id, o.need = alias, either
		conn, err := m.carryOut(ctx, o)
		if err == nil {
			conn.notify("Another run has that sandbox and lifecycle.reuse is none, so this run works in " + alias.Name + ".")
		}
		return conn, err
	}
	return m.ensure(ctx, o, old)
}

// takenByAnotherRun reports whether, under reuse: none, a run that is still going has the name. This
// run then gets a name of its own, since one history cannot follow two environments.
func (m *Manager) takenByAnotherRun(ctx context.Context, o order, old *entry) (bool, error) {
	if o.need != either || o.cfg.Config.Lifecycle.Reuse != config.ReuseNone || m.options.Run == "" || old == nil || old.Run == m.options.Run || old.Run == "" {
		return false, nil
	}
	unlock, err := m.options.Store.Records().TryLock(ctx, o.id.usersLock(), record.Exclusive)
	if unlock != nil {
		unlock()
	}
	return unlock == nil, err
}
