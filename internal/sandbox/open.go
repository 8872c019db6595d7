package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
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
		m.keepSpare(req)
	}
	return conn, err
}

// open returns the present connection if it will do. Otherwise it carries out the request, one at a time
// for each sandbox: a caller who finds another at work waits, and then looks again.
func (m *Manager) open(ctx context.Context, ref Ref, req request) (_ *Conn, err error) {
	for {
		if req.id, err = m.identify(req.cfg, ref); err != nil {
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
	m.connections.setAlias(old.identity, req.id)
	conn, created, err = m.lockAndEnsure(ctx, req)
	if err == nil {
		conn.notify("Another run has that sandbox and lifecycle.reuse is none, so this run works in " + req.id.Name + ".")
	}
	return conn, created, err
}

func (m *Manager) identify(cfg *config.Loaded, ref Ref) (identity, error) {
	return m.connections.resolve(identity{ref.Tenant, Scope(cfg), ref.Name}), CheckName(ref.Name)
}

// lookUp returns a sandbox's record, or nil if the store has none. It takes no lock.
func (m *Manager) lookUp(ctx context.Context, cfg *config.Loaded, ref Ref) (identity, *record, error) {
	id, err := m.identify(cfg, ref)
	if err != nil {
		return id, nil, err
	}
	r, err := m.records.get(ctx, id)
	return id, r, err
}

// lockRecord takes a sandbox's lock and returns its record, with the limits and exclusions that hold now.
func (m *Manager) lockRecord(ctx context.Context, cfg *config.Loaded, id identity) (_ record, unlock func(), _ error) {
	unlock, err := m.records.lock(ctx, sandboxLock, id)
	if err != nil {
		return record{}, nil, err
	}
	r, err := m.records.get(ctx, id)
	if err == nil && r == nil {
		r, err = m.recoverRecord(ctx, cfg, id)
	}
	if err == nil && r.Located {
		_, err = m.keepEngine(ctx, r, m.engines.ofPool(cfg, config.Pool{Provider: r.Engine.Provider}))
	}
	if err != nil {
		unlock()
		return record{}, nil, err
	}
	return r.withRules(Rules(cfg)), unlock, nil
}

// keepEngine returns the engine to use for a sandbox whose pool has no address, where this process has found
// one. Another process may have found another, as with a different DOCKER_HOST. The sandbox stays on its
// recorded engine while that answers: a second environment elsewhere would leave the first to come back later,
// with old files. If the environment turns up at the found address, the engine has moved, and the record
// follows. The sandbox's lock is held.
func (m *Manager) keepEngine(ctx context.Context, r *record, found provider.Engine) (provider.Engine, error) {
	atOldAddress := found
	atOldAddress.Address = r.Engine.Address
	if r.Phase != ready || !r.Located || r.Engine == found || r.Engine != atOldAddress {
		return found, nil
	}
	list := m.engines.newListing()
	if _, err := list.environments(ctx, r.Engine); err == nil {
		return r.Engine, nil
	}
	environments, _ := list.environments(ctx, found) // The engine's first use reports a failure.
	moved := slices.ContainsFunc(environments, func(env provider.Environment) bool {
		labelled, ok := recordInLabels(env)
		return ok && env.ID == r.Key && labelled.CreatedAt.Equal(r.CreatedAt)
	})
	if !moved {
		return found, nil
	}
	r.Engine = found
	return found, m.records.put(ctx, *r)
}

// recordsInLabels returns the project's sandboxes as the labels of this store's environments describe them.
func (m *Manager) recordsInLabels(ctx context.Context, cfg *config.Loaded, list *listing) []record {
	return slices.DeleteFunc(m.labelledInPools(ctx, cfg, list), func(r record) bool { return r.Scope != Scope(cfg) || !m.ownsLabelled(ctx, r) })
}

// recoverRecord writes the record of a sandbox that has none, from its labels. The sandbox's lock is held.
func (m *Manager) recoverRecord(ctx context.Context, cfg *config.Loaded, id identity) (*record, error) {
	for _, r := range m.recordsInLabels(ctx, cfg, m.engines.newListing()) {
		if r.identity == id {
			return &r, m.records.put(ctx, r)
		}
	}
	return nil, notFound(id.Name)
}

// recoverAllRecords gives a record to each of the project's environments that has none.
func (m *Manager) recoverAllRecords(ctx context.Context, cfg *config.Loaded, list *listing) error {
	for _, r := range m.recordsInLabels(ctx, cfg, list) {
		known, err := m.records.get(ctx, r.identity)
		if err != nil {
			return err
		}
		if known != nil {
			continue
		}
		unlock, err := m.records.tryLock(ctx, sandboxLock, r.identity)
		if err != nil {
			return err
		}
		if unlock == nil {
			continue
		}
		// It may have been destroyed since it was listed, so look again under the lock.
		if known, err := m.records.get(ctx, r.identity); err == nil && known == nil {
			_, _ = m.recoverRecord(ctx, cfg, r.identity) // Not finding it is no failure.
		}
		unlock()
	}
	return nil
}
