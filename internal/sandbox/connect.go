package sandbox

import (
	"context"
	"os"
	"path/filepath"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// connect is the one way from an environment to a connection that can serve calls, which get it after
// [Manager.publish]. A new environment gets its workspace and its home folder. An old one is checked for what a
// crash may have taken. The caller holds the sandbox's lock, and stores what connect changes in r.
func (m *Manager) connect(ctx context.Context, req request, r *record, isNew bool) (_ *Conn, err error) {
	var conn *Conn
	needsFiles := isNew && r.Bind == ""
	if needsFiles {
		conn, err = m.fillAndDial(ctx, req, *r)
	} else {
		conn, err = m.dial(ctx, req.cfg, *r)
	}
	if err != nil {
		return nil, err
	}
	defer conn.closeIfFailed(&err)

	if !isNew {
		notice, err := m.homes.repair(ctx, *r, conn.Session, conn.Guest)
		if err != nil {
			return nil, err
		}
		conn.notify(notice)
	}
	if err := conn.writeGitConfig(ctx, r); err != nil {
		return nil, err
	}
	if !needsFiles {
		if err := conn.Workspace.Adopt(ctx); err != nil {
			return nil, err
		}
	}
	if conn.leaveUsers, err = m.records.share(ctx, usersLock, r.identity); err != nil {
		return nil, err
	}
	// If there is a set-up, the home folder comes back after it.
	if isNew && r.Setup == "" {
		if err := m.homes.restore(ctx, *r, conn); err != nil {
			return nil, err
		}
	}
	return conn, nil
}

// publish makes a connection the one that calls get. It can be repeated.
func (m *Manager) publish(ctx context.Context, conn *Conn) error {
	if err := m.hooks.watchFiles(ctx, conn); err != nil {
		return err
	}
	return m.connections.add(conn, m.options.Run != "")
}

// dial starts an environment if it is stopped, and returns a connection that nothing else knows of.
func (m *Manager) dial(ctx context.Context, cfg *config.Loaded, r record) (*Conn, error) {
	git, err := m.projects.gitSettings(ctx, cfg, r.Tenant)
	if err != nil {
		return nil, err
	}
	options := m.workspaceOptions(r, m.Project(cfg))
	if options.Custom, err = m.views.open(ctx, cfg, r); err != nil {
		return nil, err
	}
	session, guest, err := m.engines.dial(ctx, r.Engine, r.spec(ctx))
	if err != nil {
		return nil, err
	}
	options.Session, options.Ignore = session, git.Ignore
	conn := &Conn{
		Info: m.info(r), Session: session, Workspace: workspace.New(options, workspace.Settings{}), Guest: guest,
		manager: m, record: r, usedAt: r.UsedAt,
	}
	conn.Status = Running
	if conn.Unisolated {
		conn.Root = guest.Root
	}
	conn.provider, _ = m.engines.open(r.Engine) // It has just been used.
	_, conn.statePath = conn.provider.Folders(r.Key)
	conn.stateFolder, _ = os.Stat(conn.statePath) // A provider that is not on this machine has none.
	conn.git.Store(&git)
	conn.configure(cfg)
	return conn, nil
}

// fillAndDial is dial for an empty workspace, which it fills from the newest checkpoint, or else from the source.
// A workspace on this machine is filled directly before the guest starts. Any other is filled through the guest.
func (m *Manager) fillAndDial(ctx context.Context, req request, r record) (_ *Conn, err error) {
	from := source{manager: m, cfg: req.cfg, tenant: r.Tenant}
	defer from.deleteClone()
	seed, err := m.records.history(r.identity).Seed(ctx, workspace.SeedOptions{
		Template: req.template, Rules: r.rules(), Progress: progressOf(ctx), Source: from.open,
	})
	if err != nil {
		return nil, err
	}
	defer seed.Close()

	onHost := m.engines.properties(r.Engine).OnHost
	if onHost {
		p, _ := m.engines.open(r.Engine) // It has just made the environment.
		folder, state := p.Folders(r.Key)
		if err := seed.FillFolder(ctx, folder, state); err != nil {
			return nil, err
		}
	}
	conn, err := m.dial(ctx, req.cfg, r)
	if err != nil {
		return nil, err
	}
	defer conn.closeIfFailed(&err)
	conn.notify(from.notice)
	conn.notify(seed.Notices()...)
	if !onHost {
		if err := seed.Send(ctx, conn.Session); err != nil {
			return nil, err
		}
	}
	return conn, nil
}

// A source is where a sandbox with no history gets its files.
type source struct {
	manager *Manager
	cfg     *config.Loaded
	tenant  string

	clone  string // the temporary folder that open made, or ""
	notice string
}

// open returns a folder of this machine with the files, or nil if there are none. A repository is cloned
// here, so that its token never enters a sandbox.
func (s *source) open(ctx context.Context) (_ *workspace.Project, err error) {
	configured := s.cfg.Config.Workspace.Source
	remote := gitrepo.Source{URL: configured.Git, Ref: configured.Ref, Depth: configured.Depth}
	switch {
	case remote.URL != "":
		if remote.Token, err = configured.Token.Resolve(); err != nil {
			return nil, err
		}
	case s.tenant == "" || s.cfg.SourceNamed():
		return s.manager.Project(s.cfg), nil
	case !gitrepo.IsRepository(s.cfg.Places.Project):
		s.notice = "The sandbox starts empty: the server's folder is not a git repository, and its operator has set no workspace.source."
		return nil, nil
	}

	if err := os.MkdirAll(clonesFolder(s.cfg), 0o700); err != nil {
		return nil, err
	}
	if s.clone, err = os.MkdirTemp(clonesFolder(s.cfg), ""); err != nil {
		return nil, err
	}
	progressOf(ctx)("cloning the source", 0, 0)
	if remote.URL != "" {
		err = gitrepo.Clone(ctx, remote, s.clone)
	} else {
		// A tenant gets only what is committed in the server's folder. The rest is its operator's own.
		err = gitrepo.CloneHead(ctx, s.cfg.Places.Project, s.clone)
	}
	return workspace.NewProject(s.clone, "", s.manager.options.Store.Records()), err
}

func (s *source) deleteClone() { _ = os.RemoveAll(s.clone) } // Clean-up takes what is left.

func clonesFolder(cfg *config.Loaded) string { return filepath.Join(cfg.Places.StateDir, "clones") }
