package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/store/record"
)

const (
	// askWithin bounds a question to an engine or a guest, so that one which hangs does not stop the others.
	askWithin = 10 * time.Second
	askAtOnce = 16
)

// A Filter selects among the project's sandboxes. But for Tenant, a zero field matches all.
type Filter struct {
	Tenant string
	Pool   string
	Labels map[string]string
}

func (f Filter) matches(e entry) bool {
	for name, value := range f.Labels {
		if has, ok := e.Choices.Labels[name]; !ok || has != value {
			return false
		}
	}
	return f.Pool == "" || f.Pool == e.Pool
}

// A census asks each engine once for its environments.
type census struct {
	manager *Manager
	found   map[provider.Engine][]provider.Environment
	failed  map[provider.Engine]error
}

func (m *Manager) census() *census {
	return &census{m, map[provider.Engine][]provider.Environment{}, map[provider.Engine]error{}}
}

func (c *census) list(ctx context.Context, engine provider.Engine) ([]provider.Environment, error) {
	if _, asked := c.failed[engine]; !asked {
		ctx, cancel := context.WithTimeout(ctx, askWithin)
		defer cancel()
		p, err := c.manager.provider(engine)
		if err == nil {
			c.found[engine], err = p.List(ctx)
		}
		c.failed[engine] = err
	}
	return c.found[engine], c.failed[engine]
}

func (c *census) running(ctx context.Context, e entry) (bool, error) {
	environments, err := c.list(ctx, e.Engine)
	return slices.ContainsFunc(environments, func(env provider.Environment) bool { return env.ID == e.Key && env.Running }), err
}

// labelled returns the project's sandboxes as the labels in its pools describe them.
func (c *census) labelled(ctx context.Context, cfg *config.Loaded) []entry {
	var entries []entry
	for _, pool := range poolsOf(cfg) {
		if pool.Provider == config.ProviderAuto {
			if pool.Provider, _ = c.manager.choose(ctx, cfg, pool); pool.Provider == "" {
				continue
			}
		}
		engine := c.manager.engineOf(cfg, pool)
		environments, _ := c.list(ctx, engine) // The census keeps the failure.
		for _, env := range environments {
			var e entry
			if json.Unmarshal([]byte(env.Labels[labelEntry]), &e) == nil && e.Key == env.ID && e.Scope == scopeOf(cfg) && CheckName(e.Name) == nil {
				// When it was last used is not in its labels, and must not count against it.
				e.Phase, e.Engine, e.UsedAt = ready, engine, c.manager.options.Now()
				entries = append(entries, e)
			}
		}
	}
	return entries
}

// find recovers a sandbox that has no entry from its labels. The lock is held.
func (m *Manager) find(ctx context.Context, cfg *config.Loaded, id identity) (*entry, error) {
	for _, e := range m.census().labelled(ctx, cfg) {
		if e.identity == id {
			return &e, m.put(ctx, e)
		}
	}
	return nil, notFound(id.Name)
}

// recoverAll gives an entry to each of the project's environments that has none.
func (m *Manager) recoverAll(ctx context.Context, cfg *config.Loaded, c *census) error {
	for _, e := range c.labelled(ctx, cfg) {
		if known, err := m.get(ctx, e.identity); err != nil || known != nil {
			if err != nil {
				return err
			}
			continue
		}
		unlock, err := m.options.Store.Records().TryLock(ctx, e.lockName(), record.Exclusive)
		if unlock == nil {
			if err != nil {
				return err
			}
			continue
		}
		// It may have been removed since the census, so look again under the lock.
		if known, err := m.get(ctx, e.identity); err == nil && known == nil {
			_, _ = m.find(ctx, cfg, e.identity) // Not finding it is no failure.
		}
		unlock()
	}
	return nil
}

// List returns the project's sandboxes by name. Of those that clean-up removed it has the ones with unapplied
// work, as stopped. The notes tell of engines that could not be reached, whose sandboxes show as stopped too.
func (m *Manager) List(ctx context.Context, cfg *config.Loaded, filter Filter) (infos []Info, notes []string, err error) {
	c := m.census()
	if err := m.recoverAll(ctx, cfg, c); err != nil {
		return nil, nil, err
	}
	entries, err := m.entries().List(ctx, filter.Tenant, scopeOf(cfg)+"/")
	if err != nil {
		return nil, nil, err
	}
	entries = slices.DeleteFunc(entries, func(e entry) bool { return !filter.matches(e) || e.Phase == dormant && !m.mayHaveWork(ctx, cfg, e) })
	infos = make([]Info, len(entries))
	var group errgroup.Group
	group.SetLimit(askAtOnce)
	for i, e := range entries {
		infos[i] = e.info()
		if e.Phase == dormant {
			continue
		}
		if running, _ := c.running(ctx, e); running {
			group.Go(func() error {
				m.describe(ctx, e, &infos[i])
				return nil
			})
		}
	}
	for engine, err := range c.failed {
		if err != nil {
			notes = append(notes, fmt.Sprintf("The sandboxes in %s could not be listed: %v", engine.Provider, err))
		}
	}
	slices.Sort(notes)
	return infos, append(notes, m.otherSourceNotes(ctx, cfg, filter.Tenant)...), group.Wait()
}

// otherSourceNotes tells of a tenant's sandboxes that this server cannot open. They cannot follow a changed
// source, since that looks the same as a second server with another repository on the same store.
func (m *Manager) otherSourceNotes(ctx context.Context, cfg *config.Loaded, tenant string) []string {
	if tenant == "" {
		return nil
	}
	entries, _ := m.entries().List(ctx, tenant, "") // A record of another source must not fail this one's list.
	var names []string
	for _, e := range entries {
		if e.Scope != scopeOf(cfg) {
			names = append(names, e.Name)
		}
	}
	if len(names) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("You also have sandboxes from another workspace.source (%s). Only a server with that source opens them; "+
		"if this server's was changed, ask its operator to change it back.", strings.Join(names, ", "))}
}

// mayHaveWork is true also if that cannot be told, since a sandbox that is not listed is as good as lost.
func (m *Manager) mayHaveWork(ctx context.Context, cfg *config.Loaded, e entry) bool {
	git, err := m.gitSettings(ctx, cfg, e.Tenant)
	if err != nil {
		return true
	}
	work, err := m.unapplied(ctx, cfg, e, git.Ignore)
	return err != nil || work.Any()
}

// Inspect describes a sandbox without starting it. For one that is running, this is its heartbeat.
func (m *Manager) Inspect(ctx context.Context, cfg *config.Loaded, ref Ref) (Info, error) {
	id, err := m.identify(cfg, ref)
	if err != nil {
		return Info{}, err
	}
	e, err := m.get(ctx, id)
	if err == nil && e == nil {
		err = m.locked(ctx, cfg, ref, func(found entry) error {
			e = &found
			return nil
		})
	}
	if err != nil {
		return Info{}, err
	}
	info := e.info()
	if e.Phase == dormant {
		info.Notes = []string{"It has no environment now. The next call rebuilds it from its newest checkpoint."}
		return info, nil
	}
	running, err := m.census().running(ctx, *e)
	if running {
		m.describe(ctx, *e, &info)
	}
	return info, err
}

// describe adds what a running guest says.
func (m *Manager) describe(ctx context.Context, e entry, info *Info) {
	if info.Status = Running; e.Phase != ready {
		info.Notes = []string{"It is still being made."}
		return
	}
	guest, err := m.heartbeat(ctx, &e)
	if errors.Is(err, provider.ErrStopped) {
		info.Status = Stopped
		return
	}
	if err != nil {
		info.Notes = []string{fmt.Sprintf("It does not answer: %v", err)}
		return
	}
	info.Processes, info.UsedAt, info.Notes = guest.Processes, e.UsedAt, guest.Notes
	info.Limits = provider.Resources{Memory: guest.Limits.Memory, CPUs: guest.Limits.CPUs, PIDs: guest.Limits.PIDs}
	if info.Unisolated {
		info.Root = guest.Root
	}
}

// heartbeat asks a running guest what it is doing, and counts what it reports as use. One that has stopped
// since it was listed stays so, and is [ErrStopped].
func (m *Manager) heartbeat(ctx context.Context, e *entry) (guest wire.GuestInfo, err error) {
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	m.mu.Lock()
	conn := m.boxes[e.identity]
	m.mu.Unlock()
	if conn != nil && conn.Key == e.Key {
		guest, err = wire.Info.Call(ctx, conn.Session, wire.None{})
	}
	if conn == nil || conn.Key != e.Key || errors.Is(err, wire.ErrLost) {
		var session *wire.Session
		spec := e.spec(ctx)
		spec.NoStart = true
		if session, guest, err = m.dial(ctx, e.Engine, spec); err == nil {
			_ = session.Close() // It has answered.
		}
	}
	if err != nil {
		return guest, err
	}
	active := time.Now().Add(-max(guest.Idle, 0))
	if now := m.options.Now(); guest.Processes > 0 || guest.Commands > 0 || active.After(now) {
		active = now
	}
	if active.Sub(e.UsedAt) < min(e.IdleTimeout/10, time.Minute) || !active.After(e.UsedAt) {
		return guest, nil
	}
	e.UsedAt = active
	return guest, m.amend(ctx, *e, func(e *entry) { e.UsedAt = active })
}
