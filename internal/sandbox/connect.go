package sandbox

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/budget"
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
		conn, err = m.fillAndDial(ctx, req, r)
	} else {
		conn, err = m.dial(ctx, req, r)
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
	if err := conn.setQuota(ctx); err != nil {
		return err
	}
	if err := m.hooks.watchFiles(ctx, conn); err != nil {
		return err
	}
	return m.connections.add(conn, m.options.Run != "")
}

// dial starts an environment if it is stopped, and returns a connection that nothing else knows of. It may set r.Foreign.
func (m *Manager) dial(ctx context.Context, req request, r *record) (*Conn, error) {
	cfg := req.cfg
	git, err := m.Projects.gitSettings(ctx, cfg, r.Tenant)
	if err != nil {
		return nil, err
	}
	options := m.Projects.workspaceOptions(*r, m.Projects.Of(cfg))
	if options.Custom, err = m.views.open(ctx, cfg, *r); err != nil {
		return nil, err
	}
	session, guest, err := m.engines.dial(ctx, r.Engine, r.spec(ctx))
	if err != nil {
		return nil, err
	}
	options.Session, options.Ignore = session, git.Ignore
	conn := &Conn{
		Info: m.engines.info(*r), Session: session, Workspace: workspace.New(options, workspace.Settings{}), Guest: guest,
		manager: m, record: *r, usedAt: r.UsedAt, quota: guest.Quota,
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
	if err = conn.useImageChoice(ctx, r.Chosen); err == nil {
		err = conn.leaveOutForeign(ctx, r, req.ahead)
	}
	if err != nil {
		conn.close()
		return nil, err
	}
	return conn, nil
}

// fillAndDial is dial for an empty workspace, which it fills from the newest checkpoint, or else from the source.
// A workspace on this machine is filled directly before the guest starts. Any other is filled through the guest.
func (m *Manager) fillAndDial(ctx context.Context, req request, r *record) (_ *Conn, err error) {
	var conn *Conn
	dial := func() (err error) {
		conn, err = m.dial(ctx, req, r)
		return err
	}
	defer func() {
		if conn != nil {
			conn.closeIfFailed(&err)
		}
	}()
	onHost := m.engines.properties(r.Engine).OnHost
	// The guest's system decides which folders the source's scan leaves out.
	if !onHost {
		if err := dial(); err != nil {
			return nil, err
		}
	}

	from := source{manager: m, cfg: req.cfg, tenant: r.Tenant}
	defer from.deleteClone()
	seed := req.ahead.take(ctx, r.rules())
	if seed == nil {
		if seed, err = m.seed(ctx, req, *r, &from, progressOf(ctx)); err != nil {
			return nil, err
		}
	}
	defer seed.Close()

	if onHost {
		p, _ := m.engines.open(r.Engine) // It has just made the environment.
		folder, state := p.Folders(r.Key)
		err = seed.FillFolder(ctx, folder, state, dial)
	} else if err = seed.Send(ctx, conn.Session); err == nil {
		_, _ = m.tasks.start(m.tasks.life, conn.Workspace.WatchProject) // The next steps only wait for the guest.
	}
	if err != nil {
		return nil, err
	}
	conn.notify(from.notice)
	conn.notify(seed.Notices()...)
	return conn, nil
}

func (m *Manager) seed(ctx context.Context, req request, r record, from *source, progress workspace.Progress) (*workspace.Seed, error) {
	from.releaseMemory = func() {}
	defer func() { from.releaseMemory() }()
	return m.records.history(r.identity).Seed(ctx, workspace.SeedOptions{
		Template: req.template, Spare: req.spare, Rules: r.rules(), Foreign: r.foreignPatterns(), Progress: progress, Source: from.open,
	})
}

// A source is where a sandbox with no history gets its files.
type source struct {
	manager *Manager
	cfg     *config.Loaded
	tenant  string

	clone  string // the temporary folder that open made, or ""
	notice string

	releaseMemory func() // to be called once the clone has been read
}

// cloneMemory is what a clone takes of a server's memory budget, for git and for the scan of its files.
const cloneMemory = 64 << 20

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
		return s.manager.Projects.Of(s.cfg), nil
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
	release, err := budget.Take(ctx, budget.Work, cloneMemory)
	if err != nil {
		return nil, err
	}
	s.releaseMemory = release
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

// connections keeps this process's connections: at most one for each sandbox.
type connections struct {
	tasks *tasks

	mu      sync.Mutex
	live    map[identity]*Conn
	used    map[identity]*Conn // in a run, the latest connection to each sandbox, also after it has ended
	opening map[identity]*opening
}

// An opening is a request that is being carried out. It goes on when its caller gives up, so that a first
// copy which takes longer than a client waits is there for the next call.
type opening struct {
	done chan struct{}
	conn *Conn
	err  error
}

func newConnections(tasks *tasks) *connections {
	return &connections{
		tasks: tasks, live: map[identity]*Conn{}, used: map[identity]*Conn{},
		opening: map[identity]*opening{},
	}
}

// get returns the connection to a sandbox, or nil. While the sandbox is being opened, it may be about to close.
func (cs *connections) get(id identity) (conn *Conn, beingOpened bool) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	return cs.live[id], cs.opening[id] != nil
}

// startOpening runs open as a task, unless the sandbox is being opened already. It then returns that opening.
func (cs *connections) startOpening(ctx context.Context, id identity, open func(context.Context) (*Conn, error)) (o *opening, started bool, _ error) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if other := cs.opening[id]; other != nil {
		return other, false, nil
	}
	o = &opening{done: make(chan struct{})}
	_, err := cs.tasks.start(ctx, func(ctx context.Context) {
		defer close(o.done)
		o.conn, o.err = open(ctx)
		cs.mu.Lock()
		defer cs.mu.Unlock()
		delete(cs.opening, id)
	})
	if err != nil {
		return nil, false, err
	}
	cs.opening[id] = o
	return o, true, nil
}

// add makes a connection the one that calls get, until its session or the manager ends.
func (cs *connections) add(conn *Conn, isRun bool) error {
	id := conn.record.identity
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.live[id] == conn {
		return nil
	}
	_, err := cs.tasks.start(context.Background(), func(ctx context.Context) {
		select {
		case <-conn.Session.Done():
		case <-ctx.Done():
		}
		conn.close()
	})
	if err != nil {
		return err
	}
	cs.live[id] = conn
	if isRun {
		cs.used[id] = conn
	}
	return nil
}

func (cs *connections) remove(conn *Conn) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.live[conn.record.identity] == conn {
		delete(cs.live, conn.record.identity)
	}
}

// disconnect delivers a sandbox's last file events and closes the connection, if there is one.
func (cs *connections) disconnect(id identity) {
	if conn, _ := cs.get(id); conn != nil {
		conn.flushFileHooks()
		conn.close()
	}
}

// forget drops a destroyed sandbox from those that the end of the run acts on.
func (cs *connections) forget(id identity) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	delete(cs.used, id)
}

// all returns the live connections, and in a run the last one to each other sandbox that it has used.
func (cs *connections) all() []*Conn {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	all := maps.Clone(cs.used)
	maps.Copy(all, cs.live)
	return slices.Collect(maps.Values(all))
}
