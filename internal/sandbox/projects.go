package sandbox

import (
	"context"
	"log/slog"
	"path/filepath"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// Projects keeps what is slow to learn about the user's folders: their indexes and their git settings.
type Projects struct {
	store   Store
	records records
	limits  *historyLimits
	log     *slog.Logger
	source  *gitrepo.SourceCopy // of a team's server

	mu     sync.Mutex
	opened map[string]*workspace.Project
	git    map[string]gitrepo.Settings
}

func newProjects(rs records, limits *historyLimits, log *slog.Logger) *Projects {
	return &Projects{
		store: rs.store, records: rs, limits: limits, log: log, source: gitrepo.NewSourceCopy(),
		opened: map[string]*workspace.Project{}, git: map[string]gitrepo.Settings{},
	}
}

// Of returns the user's folder, or nil if the source is not one.
func (ps *Projects) Of(cfg *config.Loaded) *workspace.Project {
	path := cfg.Config.Workspace.Source.Path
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
func (ps *Projects) ofRecord(r record) *workspace.Project {
	if r.Tenant != "" || r.Project == "" {
		return nil
	}
	return workspace.NewProject(r.Project, "", ps.store.Records()).KnownAs(r.projectID())
}

// gitSettings returns the user's git settings. A tenant gets only its name, since those of a server are its operator's.
func (ps *Projects) gitSettings(ctx context.Context, cfg *config.Loaded, tenant string) (gitrepo.Settings, error) {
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

func (ps *Projects) close() {
	ps.source.Close()
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for _, project := range ps.opened {
		project.Close()
	}
}

// GlobalIgnore returns the global ignore patterns of this machine's user.
func (ps *Projects) GlobalIgnore(ctx context.Context, cfg *config.Loaded) ([]string, error) {
	git, err := ps.gitSettings(ctx, cfg, "")
	return git.Ignore, err
}

// Recover makes the project whole if a process died while it applied. Call it once the store is open.
// If it fails, each later call that concerns the project tries again, and says so.
func (ps *Projects) Recover(ctx context.Context, cfg *config.Loaded) {
	ps.recoverApply(ctx, ps.Of(cfg), Rules(cfg))
}

// recoverApply finishes or takes back an interrupted apply. The project may be nil.
func (ps *Projects) recoverApply(ctx context.Context, project *workspace.Project, rules folder.Rules) {
	if project == nil {
		return
	}
	if err := project.Recover(ctx, ps.store.Checkpoints(""), rules); err != nil && ctx.Err() == nil {
		ps.log.Warn("could not recover from an interrupted apply", "error", err)
	}
}

// workspaceOptions ties a sandbox's workspace to its history, and to the project if it is a copy of one.
func (ps *Projects) workspaceOptions(r record, project *workspace.Project) workspace.Options {
	options := workspace.Options{History: ps.records.history(r.identity), InPlace: r.Bind != "", Admit: ps.limits.admitter(r.Tenant)}
	// A server's folder is not its tenants' own, and through it they would see each other's work.
	if r.Tenant == "" && !options.InPlace {
		options.Project = project
	}
	return options
}
