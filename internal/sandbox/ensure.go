package sandbox

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// lostFiles ends the notice of a rebuild.
const lostFiles = "Caches, and files outside the workspace and the home folder, are gone."

func notFound(name string) error {
	return errs.NotFound.Errorf("there is no sandbox %q; list the sandboxes, or create it first", name)
}

// ensure resumes the recorded environment if it is still right, and else makes one. The lock is held.
func (m *Manager) ensure(ctx context.Context, o order, old *entry) (_ *Conn, err error) {
	if old != nil && old.Phase != ready {
		if old, err = m.dropRemnant(ctx, o.cfg, *old); err != nil {
			return nil, err
		}
	}
	if old == nil && o.need == existing {
		if old, err = m.find(ctx, o.cfg, o.id); err != nil {
			return nil, err
		}
	}
	want, err := m.wanted(ctx, o, old)
	if err != nil {
		return nil, err
	}
	var notice string
	switch {
	case old == nil:
	case old.Strategy != want.Strategy:
		err = m.changeStrategy(ctx, o.cfg, *old, want)
		// A restore must not write to the project once the configuration says that the sandbox is a copy.
		if errs.ClassOf(err) == errs.LimitExceeded && old.Phase == ready && old.Strategy != config.StrategyNone {
			return m.resumeOutdated(ctx, o.cfg, *old, want, err)
		} else if err != nil {
			return nil, err
		}
		notice = "The strategy changed, so the sandbox starts again from the project. Its history and home folder are kept."
	case old.Phase == dormant:
		notice = "The sandbox had been removed, and was rebuilt from its newest checkpoint. " + lostFiles
	case old.Phase == ready && old.Key == want.Key && old.Engine == want.Engine && m.canProtect(*old, want):
		conn, err := m.resume(ctx, o.cfg, *old, want)
		if !errors.Is(err, errVanished) {
			return conn, err
		}
		if err := m.deleteEnvironment(ctx, *old); err != nil {
			return nil, err
		}
		if old, err = m.dropRemnant(ctx, o.cfg, *old); err != nil {
			return nil, err
		} else if old == nil {
			return m.ensure(ctx, o, nil)
		}
		notice = "The sandbox's environment was gone, so it was rebuilt from its newest checkpoint. Its processes, and files outside the workspace, are gone, " +
			"apart from the home folder as it was last saved."
	default:
		notice, err = m.replace(ctx, o.cfg, *old, want)
		if errs.ClassOf(err) == errs.LimitExceeded {
			return m.resumeOutdated(ctx, o.cfg, *old, want, err)
		} else if err != nil {
			return nil, err
		}
	}
	conn, err := m.build(ctx, o, want)
	if err != nil {
		return nil, err
	}
	conn.notify(notice)
	return conn, nil
}

// wanted returns the entry that an order should lead to. Old may be nil.
func (m *Manager) wanted(ctx context.Context, o order, old *entry) (want entry, err error) {
	want = entry{identity: o.id, Choices: o.choices}
	switch {
	case old != nil && o.need == fresh && (old.Phase == ready || o.fork != nil):
		return want, errs.Conflict.Errorf("the sandbox %q exists, or has a history; choose another name, or destroy it first", o.id.Name)
	case old != nil && o.need != fresh:
		want = *old
		if _, err := findPool(o.cfg, want.Choices.Pool); err != nil {
			want.Choices.Pool, want.Choices.Image = "", "" // Its pool was removed, so its work moves to the default one.
		}
	}
	if want, err = m.define(ctx, o.cfg, want); err != nil {
		return want, err
	}
	m.protect(o.cfg, &want)
	if old != nil && want.Located {
		want.Engine, err = m.settle(ctx, old, want.Engine)
	}
	return want, err
}

// replace saves and removes an environment that no longer fits the configuration.
func (m *Manager) replace(ctx context.Context, cfg *config.Loaded, old, want entry) (notice string, err error) {
	old.Exclude, old.Caches, old.MaxFiles, old.MaxSize = want.Exclude, want.Caches, want.MaxFiles, want.MaxSize
	err = m.evict(ctx, old)
	switch {
	case err == nil && (old.Phase == making || old.Run != want.Run):
		return "", nil
	case err == nil && old.Key == want.Key && old.Engine == want.Engine:
		return "A file that must be hidden or read-only came or went, so the sandbox was rebuilt. Its processes have ended. " + lostFiles, nil
	case err == nil:
		return "The sandbox's definition changed, so it was rebuilt from its newest checkpoint. Its processes have ended. " + lostFiles, nil
	case errors.Is(err, errs.Unavailable) && old.Engine != want.Engine && cfg.Config.Lifecycle.Snapshot == config.SnapshotEachChange:
		return fmt.Sprintf("The sandbox was rebuilt from its newest checkpoint. Its old environment, %s in %s, could not be reached and is left there: %v", old.Key, old.Engine.Provider, err), nil
	default:
		return "", fmt.Errorf("the definition of the sandbox %q changed, but its old environment could not be saved, so it was kept: %w", old.Name, err)
	}
}

// resumeOutdated goes on in an environment that is too large to be replaced, since only there can it be made
// smaller. If it may show more than the wanted one would, it serves nothing but a restore.
func (m *Manager) resumeOutdated(ctx context.Context, cfg *config.Loaded, old, want entry, cause error) (*Conn, error) {
	kept := want
	kept.Key, kept.Image, kept.Root, kept.Run = old.Key, old.Image, old.Root, old.Run
	usable := old.Engine == want.Engine && old.Strategy == want.Strategy && slices.Equal(old.Mounts, want.Mounts) && m.canProtect(old, want)
	if !usable {
		kept = old
	}
	conn, err := m.resume(ctx, cfg, old, kept)
	if err != nil {
		return nil, err
	}
	const loss = "That drops whatever a restore has moved aside. To keep all, the user can raise the limit."
	if usable {
		conn.notify(fmt.Sprintf("The sandbox's definition changed, but it is past a limit and cannot be saved, so it still has its old environment, with the workspace at %s. "+
			"Delete what is too large, or call restore. It is then rebuilt when it next starts, as after the sandbox action stop. %s", conn.Root, loss))
		return conn, nil
	}
	conn.notify("The sandbox's isolation changed, so until it is rebuilt only restore works. The first call that finds it within its limits rebuilds it. " + loss)
	conn.restoreOnly.Store(&cause)
	return conn, nil
}

// resume connects to an environment that is ready, unless this process is connected already.
func (m *Manager) resume(ctx context.Context, cfg *config.Loaded, old, want entry) (_ *Conn, err error) {
	notice, err := m.protectAgain(ctx, old, want)
	if err != nil {
		return nil, err
	}
	// If all its users died before removing it, the doom must not fall on a newcomer's work.
	if want.DeleteWhenUnused {
		if unlock, _ := m.options.Store.Records().TryLock(ctx, want.usersLock(), record.Exclusive); unlock != nil {
			unlock()
			want.DeleteWhenUnused = false
		}
	}
	m.mu.Lock()
	conn := m.boxes[want.identity]
	m.mu.Unlock()
	connected := conn != nil && conn.alive() && conn.Key == want.Key
	if connected {
		conn.configure(cfg)
	} else if conn, err = m.connect(ctx, cfg, want); err != nil {
		return nil, err
	}
	if !connected {
		err = m.mendHome(ctx, conn.Session, conn.Guest, want, conn.notify)
		if err == nil {
			err = m.furnish(ctx, conn, &want)
		}
		if err == nil {
			err = conn.Workspace.Adopt(ctx)
		}
	}
	if err == nil && (old.lingers() != want.lingers() || conn.Guest.Linger != want.lingers()) {
		_, err = wire.SetLinger.Call(ctx, conn.Session, want.lingers())
	}
	if err == nil && !reflect.DeepEqual(old, want) {
		// The set-up records its progress without the lock.
		err = m.amend(ctx, want, func(e *entry) {
			want.Setup = e.Setup
			*e = want
		})
	}
	if err == nil && !connected {
		err = m.attach(ctx, conn)
	}
	if err == nil {
		err = m.admit(ctx, conn)
	}
	if err != nil {
		if !connected {
			conn.close()
		}
		return nil, err
	}
	if conn.notify(notice); !inForce(conn.Guest.Limits, old.Resources, want.Resources) {
		conn.notify("The changed resources are not in force yet: stop the sandbox, and the next call starts it with those that it can have.")
	}
	conn.restoreOnly.Store(nil)
	conn.touch(ctx)
	return conn, nil
}

// errVanished is wrapped by the error for an environment that its provider no longer has.
var errVanished = errors.New("the environment is gone")

// dial reaches a guest.
func (m *Manager) dial(ctx context.Context, engine provider.Engine, spec provider.Spec) (*wire.Session, wire.GuestInfo, error) {
	p, err := m.provider(engine)
	if err != nil {
		return nil, wire.GuestInfo{}, err
	}
	// A guest may be just leaving, or be left over from another version.
	for retries := 2; ; retries-- {
		stream, err := p.Connect(ctx, spec)
		if errors.Is(err, errs.NotFound) {
			return nil, wire.GuestInfo{}, errs.Unavailable.Errorf("%w: %s", errVanished, err.Error())
		}
		if err != nil {
			return nil, wire.GuestInfo{}, err
		}
		var info wire.GuestInfo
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

// connect returns a box that nothing else knows of yet.
func (m *Manager) connect(ctx context.Context, cfg *config.Loaded, e entry) (*Conn, error) {
	git, err := m.gitSettings(ctx, cfg, e.Tenant)
	if err != nil {
		return nil, err
	}
	custom, err := m.custom(ctx, cfg, e)
	if err != nil {
		return nil, err
	}
	session, guest, err := m.dial(ctx, e.Engine, e.spec(ctx))
	if err != nil {
		return nil, err
	}
	p, _ := m.provider(e.Engine) // It has just been dialled.
	conn := &Conn{Info: e.info(), Session: session, Guest: guest, manager: m, provider: p, entry: e, folder: hostFolderOf(p, e.Key), used: e.UsedAt}
	conn.git.Store(&git)
	if conn.Status = Running; conn.Unisolated {
		conn.Root = guest.Root
	}
	options := workspace.Options{History: m.history(e.identity), Session: session, InPlace: e.Bind != "", Custom: custom, Ignore: git.Ignore}
	// A server's folder is not its tenants' own, and through it they would see each other's work.
	if e.Tenant == "" && e.Bind == "" {
		options.Project = m.Project(cfg)
	}
	conn.Workspace = workspace.New(options, workspace.Settings{})
	conn.configure(cfg)
	return conn, nil
}

func (m *Manager) attach(ctx context.Context, conn *Conn) (err error) {
	if conn.leave, err = m.options.Store.Records().Lock(ctx, conn.entry.usersLock(), record.Shared); err != nil || m.options.Attach == nil {
		return err
	}
	return m.options.Attach(ctx, conn)
}

// admit makes a box the one that calls get.
func (m *Manager) admit(ctx context.Context, conn *Conn) error {
	if err := m.watchForHooks(ctx, conn); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.life.Err(); err != nil {
		return err
	}
	if m.boxes[conn.entry.identity] != conn {
		if m.boxes[conn.entry.identity] = conn; m.options.Run != "" {
			m.used[conn.entry.identity] = conn
		}
		m.tasks.Go(func() {
			select {
			case <-conn.Session.Done():
			case <-m.life.Done():
			}
			conn.close()
		})
	}
	return nil
}
