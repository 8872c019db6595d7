package sandbox

import (
	"context"
	"errors"

	"sandbox-mcp/internal/guest/wire"
)

// This file deals with an environment whose guest speaks another version of the protocol. The sandbox's lock is held.

const noticeNewVersion = "The server's version changed, so the sandbox was started again with its files. Its processes have ended."

// isLeftByOtherVersion reports whether err came from a guest of another version that no process is connected to.
func (rs records) isLeftByOtherVersion(ctx context.Context, r record, err error) bool {
	if !errors.Is(err, wire.ErrVersion) {
		return false
	}
	used, err := rs.isHeld(ctx, usersLock, r.identity)
	return err == nil && !used
}

// resumeAcrossVersions is resume. A team's server also stops a guest of another version, since its users cannot be
// asked to. If the environment is gone, the notice says why.
func (m *Manager) resumeAcrossVersions(ctx context.Context, req request, old record, p plan) (_ *Conn, noticeIfGone string, _ error) {
	conn, err := m.resume(ctx, req, old, p)
	if !m.options.Shared || !m.records.isLeftByOtherVersion(ctx, old, err) {
		return conn, noticeWasGone, err
	}
	if err := m.teardown.stop(ctx, old); err != nil {
		return nil, "", err
	}
	if conn, err = m.resume(ctx, req, old, p); err == nil {
		conn.notify(noticeNewVersion)
	}
	return conn, noticeNewVersion + " " + lostFiles, err
}

// dialToSave also reaches the files of an environment that only this version's guest could save from being lost.
func (es *engines) dialToSave(ctx context.Context, r record) (*wire.Session, error) {
	spec := r.spec(ctx)
	session, _, err := es.dial(ctx, r.Engine, spec)
	if errors.Is(err, wire.ErrVersion) && es.properties(r.Engine).StopLosesFiles {
		spec.Salvage = true
		session, _, err = es.dial(ctx, r.Engine, spec)
	}
	return session, err
}
