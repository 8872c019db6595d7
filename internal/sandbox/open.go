package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"strings"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// Choices are what a sandbox was created with, in place of the configuration. A zero field follows the configuration.
type Choices struct {
	Pool        string            `json:"pool,omitempty"`
	Image       string            `json:"image,omitempty"`
	Lifecycle   string            `json:"lifecycle,omitempty"`
	IdleTimeout time.Duration     `json:"idle_timeout,omitempty"`
	Labels      map[string]string `json:"labels,omitempty"`
}

func (c Choices) check() error {
	for name := range c.Labels {
		if name == "" || strings.HasPrefix(name, provider.LabelPrefix) {
			return errs.InvalidArgument.Errorf("the label %q is empty or starts with %q, which is reserved; choose another name", name, provider.LabelPrefix)
		}
	}
	switch c.Lifecycle {
	case "", config.LifecycleOneshot, config.LifecycleSession, config.LifecycleLongRunning, config.LifecyclePersistent:
	default:
		return errs.InvalidArgument.Errorf("%q is not a lifecycle; choose oneshot, session, longrunning or persistent", c.Lifecycle)
	}
	if c.IdleTimeout < 0 {
		return errs.InvalidArgument.Errorf("the idle timeout is negative; give a length of time such as 30m")
	}
	return nil
}

// inherit fills the zero fields from a parent's choices. An image is not taken to another pool.
func (c Choices) inherit(parent Choices) Choices {
	c.Pool, c.Lifecycle, c.IdleTimeout = cmp.Or(c.Pool, parent.Pool), cmp.Or(c.Lifecycle, parent.Lifecycle), cmp.Or(c.IdleTimeout, parent.IdleTimeout)
	if c.Image == "" && c.Pool == parent.Pool {
		c.Image = parent.Image
	}
	if c.Labels == nil {
		c.Labels = parent.Labels
	}
	return c
}

// A mode says whether a request may, or must, create its sandbox.
type mode int

const (
	mustExist mode = iota
	createIfMissing
	mustBeNew
)

// A request asks for a live sandbox.
type request struct {
	cfg      *config.Loaded
	id       identity
	mode     mode
	choices  Choices
	searched bool            // the engine was asked for an environment that has lost its record
	build    *provider.Build // makes the image, once that is known; may be nil
	ahead    *readAhead      // may be nil

	// A fork starts its history at a checkpoint of its parent. The template, if not nil, has the same files.
	parent     *Conn
	checkpoint string
	template   *workspace.Template
	spare      folder.Spare
}

// Open connects to a sandbox, starting or rebuilding it as needed. An unknown one is errs.NotFound.
// While a connection lives, Open returns that same one and costs next to nothing, so call it for each operation.
func (m *Manager) Open(ctx context.Context, cfg *config.Loaded, ref Ref) (*Conn, error) {
	return m.open(ctx, ref, request{cfg: cfg, mode: mustExist})
}

// Ensure is Open, except that it creates a sandbox that is unknown.
func (m *Manager) Ensure(ctx context.Context, cfg *config.Loaded, ref Ref) (*Conn, error) {
	return m.open(ctx, ref, request{cfg: cfg, mode: createIfMissing})
}

// Create makes a sandbox from the source. With no name it makes one up. One that exists is errs.Conflict.
func (m *Manager) Create(ctx context.Context, cfg *config.Loaded, ref Ref, choices Choices) (*Conn, error) {
	if err := choices.check(); err != nil {
		return nil, err
	}
	ref.Name = cmp.Or(ref.Name, randomName())
	return m.open(ctx, ref, request{cfg: cfg, mode: mustBeNew, choices: choices})
}

func randomName() string { return "box-" + strings.ToLower(rand.Text()[:6]) }

// Fork makes the sandbox name from a checkpoint of another, or with "" from its present state. The
// choices that are zero are the other's.
func (m *Manager) Fork(ctx context.Context, cfg *config.Loaded, from *Conn, checkpoint, name string, choices Choices) (_ *Conn, err error) {
	name = cmp.Or(name, randomName())
	if err := cmp.Or(CheckName(name), choices.check()); err != nil {
		return nil, err
	}
	if from.record.Strategy != config.StrategyCopyOnWrite {
		return nil, errs.InvalidArgument.Errorf("a sandbox of the strategy %s cannot be forked; use copy_on_write", from.record.Strategy)
	}
	req := request{cfg: cfg, mode: mustBeNew, choices: choices.inherit(from.record.Choices), parent: from, checkpoint: checkpoint}
	if checkpoint == "" || checkpoint == workspace.NameNow {
		path, _ := from.provider.Folders(from.Key)
		if req.checkpoint, req.template, err = from.Workspace.Template(ctx, path); err != nil {
			return nil, err
		}
	}
	conn, err := m.open(ctx, Ref{from.Tenant, name}, req)
	if err == nil && conn.statePath != "" && from.statePath != "" {
		m.spares.keep(req)
	}
	return conn, err
}

// open returns the present connection if it will do. Otherwise it carries out the request, one at a time
// for each sandbox: a caller who finds another at work waits, and then looks again.
func (m *Manager) open(ctx context.Context, ref Ref, req request) (_ *Conn, err error) {
	for {
		if req.id, err = m.finder.identify(req.cfg, ref); err != nil {
			return nil, err
		}
		conn, beingOpened := m.connections.get(req.id)
		if conn != nil && !beingOpened && req.mode != mustBeNew && conn.fits(req.cfg) {
			if err := conn.Session.AwaitLink(ctx); err != nil {
				return nil, err
			}
			if !conn.alive() || conn.lost(ctx) {
				conn.close()
				continue
			}
			conn.recordUse(ctx)
			return conn, nil
		}
		o, started, err := m.connections.startOpening(ctx, req.id, func(ctx context.Context) (*Conn, error) {
			conn, created, err := m.lockAndEnsure(ctx, req)
			// The lock is free again, since the hook may use the sandbox through the command line.
			// A sandbox with a set-up is ready only after that.
			if created && !conn.SetupDue() {
				m.hooks.onReady(ctx, req.cfg, conn.record)
			}
			return conn, err
		})
		if err != nil {
			return nil, err
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-o.done:
		}
		// Those who waited for a sandbox whose making was interrupted must not start it again.
		if started || errors.Is(o.err, errInterrupted) {
			return o.conn, o.err
		}
	}
}

func (m *Manager) lockAndEnsure(ctx context.Context, req request) (conn *Conn, created bool, _ error) {
	if err := req.cfg.CheckProject(); err != nil {
		return nil, false, err
	}
	unlock, err := m.records.lock(ctx, sandboxLock, req.id)
	if err != nil {
		return nil, false, err
	}
	defer unlock()
	old, err := m.records.get(ctx, req.id)
	if err != nil {
		return nil, false, err
	}

	// Under reuse: none, another run that is still going may have the name. This run then gets a name of
	// its own, since one history cannot follow two environments.
	run, taken := m.options.Run, false
	ofAnotherRun := old != nil && old.Run != "" && run != "" && old.Run != run
	if ofAnotherRun && req.mode == createIfMissing && req.cfg.Config.Lifecycle.Reuse == config.ReuseNone {
		if taken, err = m.records.isHeld(ctx, usersLock, req.id); err != nil {
			return nil, false, err
		}
	}
	if !taken {
		return m.ensure(ctx, req, old)
	}
	req.id.Name = req.id.Name[:min(len(req.id.Name), maxName-7)] + "-" + digest(run)[:6]
	m.finder.setAlias(old.identity, req.id)
	conn, created, err = m.lockAndEnsure(ctx, req)
	if err == nil {
		conn.notify("Another run has that sandbox and lifecycle.reuse is none, so this run works in " + req.id.Name + ".")
	}
	return conn, created, err
}
