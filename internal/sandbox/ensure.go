package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"reflect"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
)

// The sandbox's lock is held throughout this file.

// undoTimeout bounds the removal of what could not be finished.
const undoTimeout = 2 * time.Minute

// ensure works out what a sandbox should be, and makes it so. Old is the sandbox's record, or nil. Created says
// that the connection is to an environment which had no ready record.
func (m *Manager) ensure(ctx context.Context, req request, old *record) (conn *Conn, created bool, err error) {
	if old != nil && old.Phase != ready {
		if old, err = m.teardown.destroyIfNoHistory(ctx, req.cfg, *old); err != nil {
			return nil, false, err
		}
	}
	if old == nil && req.mode == mustExist {
		if old, err = m.owner.recoverRecord(ctx, req.cfg, req.id); err != nil {
			return nil, false, err
		}
	}
	defined, err := m.wanted(ctx, req, old)
	if err != nil {
		return nil, false, err
	}
	var namesakes string
	if old == nil && !req.searched {
		req.searched, req.ahead = true, m.startReadAhead(ctx, req, defined.record)
		defer req.ahead.close()
		if old, namesakes = m.owner.findNamesakes(ctx, defined.record); old != nil {
			if err := m.records.put(ctx, *old); err != nil {
				return nil, false, err
			}
			return m.ensure(ctx, req, old)
		}
	}
	defined, keptImage, err := m.settleImage(ctx, req, old, defined)
	if err != nil {
		return nil, false, err
	}
	req.build = defined.build
	conn, created, err = m.carryOut(ctx, req, old, defined.record)
	if err == nil {
		conn.notify(namesakes, keptImage)
	}
	return conn, created, err
}

// carryOut makes the plan that leads from old to want, and follows it.
func (m *Manager) carryOut(ctx context.Context, req request, old *record, want record) (conn *Conn, created bool, err error) {
	if err := m.checkUpload(ctx, req.cfg, want); err != nil {
		return nil, false, err
	}
	p := makePlan(old, want, m.engines.properties(want.Engine), req.cfg.Config.Lifecycle.Snapshot)
	if p.action == actionCreate && want.inherited {
		p.notice = noticeInherited
	}

	switch p.action {
	case actionCreate:
	case actionResume:
		conn, p.notice, err = m.resumeAcrossVersions(ctx, req, *old, p)
		if err == nil {
			conn.restoreOnly.Store(nil)
		}
		if !errors.Is(err, errEnvironmentGone) {
			return conn, false, err
		}
		// The provider may still have parts of it.
		if err = m.teardown.deleteEnvironment(ctx, *old); err == nil {
			old, err = m.teardown.destroyIfNoHistory(ctx, req.cfg, *old)
		}
		if err == nil && old == nil {
			return m.ensure(ctx, req, nil)
		}
	case actionReplace:
		err = m.teardown.evict(ctx, old.withRules(Rules(req.cfg)))
		if p.mayLeaveOld && errors.Is(err, errs.Unavailable) {
			p.notice = fmt.Sprintf("The sandbox was rebuilt from its newest checkpoint. Its old environment, %s in %s, could not be reached and is left there for `sandbox-mcp gc`: %v",
				old.Key, old.Engine.Provider, err)
			err = m.records.leave(ctx, *old, false)
		} else if err != nil {
			err = fmt.Errorf("the definition of the sandbox %q changed, but its old environment could not be saved, so it was kept: %w", old.Name, err)
		}
	case actionChangeStrategy:
		err = m.changeStrategy(ctx, req.cfg, *old, want)
	}
	if p.ifTooLarge != nil && errs.ClassOf(err) == errs.LimitExceeded {
		conn, err = m.resumeTooLarge(ctx, req, *old, *p.ifTooLarge, err)
		return conn, false, err
	}
	if err != nil {
		return nil, false, err
	}

	if conn, err = m.create(ctx, req, p.next); err != nil {
		return nil, false, err
	}
	conn.notify(p.notice, conn.record.imageNote())
	return conn, true, nil
}

// resume connects to an environment that is ready, unless this process is connected to it already.
func (m *Manager) resume(ctx context.Context, req request, old record, p plan) (_ *Conn, err error) {
	next, endedProcesses := p.next, false
	if p.restart {
		endedProcesses, _ = m.engines.newListing().running(ctx, old) // Stopping meets the same failure.
		if err := m.teardown.stop(ctx, old); err != nil {
			return nil, err
		}
	}
	// Clear the pending delete if no process holds the sandbox, or it would delete the next user's work.
	if next.DeleteWhenUnused {
		next.DeleteWhenUnused, _ = m.records.isHeld(ctx, usersLock, next.identity)
	}

	conn, _ := m.connections.get(next.identity)
	if conn != nil && conn.alive() && conn.Key == next.Key {
		conn.configure(req.cfg)
		if err := conn.useImageChoice(ctx, next.Chosen); err != nil {
			return nil, err
		}
	} else {
		if conn, err = m.connect(ctx, req, &next, false); err != nil {
			return nil, err
		}
		defer conn.closeIfFailed(&err)
	}
	if old.lingers() != next.lingers() || conn.Guest.Linger != next.lingers() {
		if _, err := wire.SetLinger.Call(ctx, conn.Session, next.lingers()); err != nil {
			return nil, err
		}
	}
	if !reflect.DeepEqual(old, next) {
		err := m.records.update(ctx, next, func(r *record) {
			next.Setup = r.Setup // The set-up records its progress without the sandbox's lock.
			*r = next
		})
		if err != nil {
			return nil, err
		}
	}
	if err := m.publish(ctx, conn); err != nil {
		return nil, err
	}

	if endedProcesses {
		conn.notify(noticeRestarted)
	}
	if !limitsInForce(conn.Guest.Limits, old.Resources, next.Resources) {
		conn.notify("The changed resources are not in force yet: stop the sandbox, and the next call starts it with those that it can have.")
	}
	conn.recordUse(ctx)
	return conn, nil
}

// limitsInForce reports whether a guest has the limits that were changed from old to want.
func limitsInForce(has wire.Limits, old, want config.Resources) bool {
	// The kernel rounds a limit. One that was lifted gives way to a default, which is not known here.
	holds := func(has, old, want float64) bool {
		near := func(limit float64) bool { return math.Abs(has-limit) <= limit/100 }
		return old == want || want == 0 && !near(old) || near(want)
	}
	return holds(float64(has.Memory), float64(old.Memory), float64(want.Memory)) &&
		holds(has.CPUs, old.CPUs, want.CPUs) && holds(float64(has.PIDs), float64(old.PIDs), float64(want.PIDs))
}

// resumeTooLarge follows [plan.ifTooLarge]. Cause is why the environment could not be saved.
func (m *Manager) resumeTooLarge(ctx context.Context, req request, old record, p plan, cause error) (*Conn, error) {
	conn, err := m.resume(ctx, req, old, p)
	if err != nil {
		return nil, err
	}
	const loss = "That drops whatever a restore has moved aside. To keep all, the user can raise the limit."
	if p.restoreOnly {
		conn.restoreOnly.Store(&cause)
		conn.notify("The sandbox's isolation changed, so until it is rebuilt only restore works. The first call that finds it within its limits rebuilds it. " + loss)
	} else {
		conn.restoreOnly.Store(nil)
		conn.notify(fmt.Sprintf("The sandbox's definition changed, but it is past a limit and cannot be saved, so it still has its old environment, with the workspace at %s. "+
			"Delete what is too large, or call restore. It is then rebuilt when it next starts, as after the sandbox action stop. %s", conn.Root, loss))
	}
	return conn, nil
}

// create makes an environment and fills it. The set-up comes later: see [Conn.SetUp]. If it fails, nothing
// new is left. If the process dies, the record says making, and the next request or clean-up deletes the rest.
func (m *Manager) create(ctx context.Context, req request, r record) (*Conn, error) {
	hadHistory, err := m.records.hasHistory(ctx, r.identity)
	if err != nil {
		return nil, err
	}
	if r, err = m.owner.madeHere(ctx, req.cfg, r); err != nil {
		return nil, err
	}
	p, err := m.engines.open(r.Engine)
	if err != nil {
		return nil, err
	}
	r.Maker.Account = p.Account()
	now := m.options.Now()
	r.Phase, r.Build, r.CreatedAt, r.UsedAt = making, rand.Text(), now, now
	r.GitConfig, r.Setup, r.Foreign, r.DeleteWhenUnused = "", "", nil, false
	if len(r.Chosen.Setup)+len(req.cfg.Config.Workspace.Setup) > 0 {
		r.Setup = setupPending
	}
	if err := m.records.reserve(ctx, req.cfg, r); err != nil {
		return nil, err
	}

	running, stopWatching := m.records.untilInterrupted(ctx, r.identity)
	conn, madeEnvironment, err := m.makeEnvironment(running, req, &r, hadHistory)
	if err == nil {
		r.Phase = ready
		if err = m.records.put(running, r); err == nil {
			err = m.publish(running, conn)
		}
		conn.closeIfFailed(&err)
	}
	interrupted := context.Cause(running)
	stopWatching()
	if err == nil {
		return conn, nil
	}

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
	defer cancel()
	if err := m.teardown.undoCreate(ctx, req.cfg, r, madeEnvironment, hadHistory); err != nil {
		m.options.Log.Warn("could not remove an unfinished sandbox; clean-up will", "sandbox", r.Name, "error", err)
	}
	if interrupted != nil {
		return nil, interrupted
	}
	m.hooks.onError(ctx, req.cfg, r, err)
	return nil, err
}

// makeEnvironment has the provider make an environment, and connects to it. Made says whether there is now
// an environment of this call's own, even with an error.
func (m *Manager) makeEnvironment(ctx context.Context, req request, r *record, hadHistory bool) (conn *Conn, made bool, _ error) {
	p, err := m.engines.open(r.Engine)
	if err != nil {
		return nil, false, err
	}
	if err := m.engines.prepareImage(ctx, *r, req.build); err != nil {
		return nil, false, err
	}
	if req.parent != nil {
		if err := req.parent.Workspace.Fork(ctx, req.checkpoint, r.Name, m.options.Now()); err != nil {
			return nil, false, err
		}
	}
	if r.needsView() {
		if err = m.views.create(ctx, req.cfg, r); err == nil {
			err = m.records.put(ctx, *r)
		}
		if err != nil {
			return nil, false, err
		}
	}
	r.Protected = readOnlyPaths(req.cfg, r.Bind)

	err = p.Create(ctx, r.spec(ctx))
	if errors.Is(err, errs.Conflict) {
		// An environment with no record holds the only copy of its work, unless there is a history.
		if !hadHistory && req.parent == nil && !m.owner.isLeftoverThere(ctx, *r) {
			conn, err = m.takeOver(ctx, req, r)
			if !errors.Is(err, errEnvironmentGone) {
				return conn, false, err
			}
			if err := m.records.put(ctx, *r); err != nil {
				return nil, false, err
			}
		}
		if err = p.Destroy(ctx, r.Key); err == nil {
			err = p.Create(ctx, r.spec(ctx))
		}
	}
	if err != nil {
		return nil, false, err
	}
	if req.parent != nil {
		conn, err = m.connectFork(ctx, req, r, p)
	} else {
		conn, err = m.connect(ctx, req, r, true)
	}
	return conn, true, err
}

// takeOver connects to an environment that has the wanted key but had no record, and keeps the choices in its
// labels. If the environment has lost its files, r is left as the record of one that is still to be made.
func (m *Manager) takeOver(ctx context.Context, req request, r *record) (*Conn, error) {
	setup := r.Setup
	r.Build, r.Setup = "", ""
	// This also records it as ready, so that it is not taken for half made if this process dies.
	if found, err := m.owner.recoverRecord(ctx, req.cfg, r.identity); err == nil && found.Key == r.Key {
		if kept, err := m.define(ctx, req.cfg, *found); err == nil && kept.Key == r.Key && kept.Engine == r.Engine {
			*r = kept.record
		}
	}
	conn, err := m.connect(ctx, req, r, false)
	if errors.Is(err, errEnvironmentGone) {
		r.Phase, r.Setup = making, setup
	}
	return conn, err
}

// changeStrategy has a sandbox start again from the source, since one kind of workspace cannot continue
// another. The history and the home folder stay. It refuses while there is unapplied work.
func (m *Manager) changeStrategy(ctx context.Context, cfg *config.Loaded, old, want record) error {
	work, err := m.Reader.unapplied(ctx, cfg, old)
	if err != nil {
		return err
	}
	if work.Any() {
		return errs.Conflict.Errorf("the sandbox %q has unapplied work, which a change of strategy would strand; go back to %s and apply it, or destroy the sandbox", old.Name, old.Strategy)
	}
	// This also drops the approvals, which were given for another kind of workspace.
	if err := m.teardown.evictAndAnnounce(ctx, cfg, old.withRules(Rules(cfg))); err != nil {
		return err
	}
	// Only the history as it stands shows that an apply whose process died was complete.
	m.Projects.Recover(ctx, cfg)
	if err := m.records.history(old.identity).EndStrategy(ctx, old.Strategy, old.Strategy == config.StrategyNone); err != nil {
		return err
	}
	if err := m.views.destroy(ctx, cfg, old); err != nil {
		return err
	}
	want.Phase = evicted
	return m.records.put(ctx, want)
}
