package sandbox

import (
	"context"
	"path/filepath"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// projects keeps what is slow to learn about the user's folders: their indexes and their git settings.
type projects struct {
	store  Store
	source *gitrepo.SourceCopy // of a team's server

	mu     sync.Mutex
	opened map[string]*workspace.Project
	git    map[string]gitrepo.Settings
}

func newProjects(store Store) *projects {
	return &projects{store: store, source: gitrepo.NewSourceCopy(), opened: map[string]*workspace.Project{}, git: map[string]gitrepo.Settings{}}
}

// Project returns the user's folder, or nil if the source is not one.
func (m *Manager) Project(cfg *config.Loaded) *workspace.Project {
	ps, path := m.projects, cfg.Config.Workspace.Source.Path
	if path == "" {
		return nil
	}
	ps.mu.Lock()
	defer ps.mu.Unlock()
	key := path + "\x00" + cfg.SourceID
	if ps.opened[key] == nil {
		ps.opened[key] = workspace.NewProject(path, filepath.Join(cfg.Places.StateDir, "index"), ps.store.Records()).KnownAs(cfg.SourceID)
	}
	return ps.opened[key]
}

// ofRecord returns the folder that a sandbox copies, or nil. It needs no configuration, and keeps no index.
func (ps *projects) ofRecord(r record) *workspace.Project {
	if r.Tenant != "" || r.Project == "" {
		return nil
	}
	return workspace.NewProject(r.Project, "", ps.store.Records()).KnownAs(r.projectID())
}

// gitSettings returns the user's git settings. A tenant gets only its name, since those of a server are its operator's.
func (ps *projects) gitSettings(ctx context.Context, cfg *config.Loaded, tenant string) (gitrepo.Settings, error) {
	if tenant != "" {
		return gitrepo.TenantSettings(tenant), nil
	}
	ps.mu.Lock()
	settings, known := ps.git[cfg.Places.Project]
	ps.mu.Unlock()
	if known && !settings.Stale() {
		return settings, nil
	}
	settings, err := gitrepo.LoadSettings(ctx, cfg.Places.Project)
	if err == nil {
		ps.mu.Lock()
		ps.git[cfg.Places.Project] = settings
		ps.mu.Unlock()
	}
	return settings, err
}

func (ps *projects) close() {
	ps.source.Close()
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for _, project := range ps.opened {
		project.Close()
	}
}

// GlobalIgnore returns the global ignore patterns of this machine's user.
func (m *Manager) GlobalIgnore(ctx context.Context, cfg *config.Loaded) ([]string, error) {
	git, err := m.projects.gitSettings(ctx, cfg, "")
	return git.Ignore, err
}

// Recover makes the project whole if a process died while it applied. Call it once the store is open.
// If it fails, each later call that concerns the project tries again, and says so.
func (m *Manager) Recover(ctx context.Context, cfg *config.Loaded) {
	m.recoverApply(ctx, m.Project(cfg), Rules(cfg))
}

// recoverApply finishes or takes back an interrupted apply. The project may be nil.
func (m *Manager) recoverApply(ctx context.Context, project *workspace.Project, rules folder.Rules) {
	if project == nil {
		return
	}
	if err := project.Recover(ctx, m.options.Store.Checkpoints(""), rules); err != nil && ctx.Err() == nil {
		m.options.Log.Warn("could not recover from an interrupted apply", "error", err)
	}
}

// workspaceOptions ties a sandbox's workspace to its history, and to the project if it is a copy of one.
func (m *Manager) workspaceOptions(r record, project *workspace.Project) workspace.Options {
	options := workspace.Options{History: m.records.history(r.identity), InPlace: r.Bind != "", Admit: m.admitter(r.Tenant)}
	// A server's folder is not its tenants' own, and through it they would see each other's work.
	if r.Tenant == "" && !options.InPlace {
		options.Project = project
	}
	return options
}
