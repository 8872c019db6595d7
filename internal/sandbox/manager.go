// Package sandbox manages sandboxes over their whole life, on any [Provider].
//
// A sandbox is a name with a history, and an environment that can be replaced: one that is lost, idle or
// out of date comes back from the newest checkpoint. Only [Manager.Remove], or a lifecycle that says so,
// gives up work. Any number of processes may manage the same sandboxes at once, through the store.
package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/gitrepo"
	"sandbox-mcp/internal/workspace/strategy"
)

// A Store holds what the processes share.
type Store interface {
	Records() record.Store
	Checkpoints(tenant string) checkpoint.Store
}

// An Observer keeps things about a sandbox that must go with its environment, such as approvals and tokens.
type Observer interface {
	// Removed says that a sandbox's environment is gone for good: it was destroyed, or evicted by clean-up or by
	// a change of strategy. The sandbox's lock is held, so no new sandbox can have the name yet.
	Removed(ctx context.Context, info Info)
}

// Options set up a Manager.
type Options struct {
	Store Store // [Manager.Key] needs none

	Providers provider.Kinds
	Host      provider.Host

	// Run is a random id for a process that is a run: a server, or a command that executes something.
	// Give it as the Owner of commands, so that an abort ends them.
	Run string

	// Shared is for a team's server. It is no run, but takes a last checkpoint as it leaves.
	Shared bool

	// Attach, if not nil, is called for each new connection to a guest, before any command, and before
	// the set-up. What it starts should end with Box.Session.
	Attach func(ctx context.Context, conn *Conn) error

	Observer Observer // [Manager.Key] needs none

	Now func() time.Time // nil is the real clock
	Log *slog.Logger     // nil discards
}

// A Manager is safe for parallel use. Each call takes the configuration that holds at that moment.
type Manager struct {
	options Options
	life    context.Context
	stop    context.CancelFunc
	tasks   sync.WaitGroup

	strategies strategy.Registry

	mu        sync.Mutex
	boxes     map[identity]*Conn
	used      map[identity]*Conn // in a run, the latest connection to each sandbox, also after its end
	flights   map[identity]*flight
	aliases   map[identity]identity
	providers map[provider.Engine]provider.Provider
	projects  map[string]*workspace.Project
	git       map[string]gitrepo.Settings
	pruned    time.Time
}

// NewManager does no I/O.
func NewManager(options Options) *Manager {
	if options.Now == nil {
		options.Now = time.Now
	}
	if options.Log == nil {
		options.Log = slog.New(slog.DiscardHandler)
	}
	m := &Manager{
		options: options, boxes: map[identity]*Conn{}, used: map[identity]*Conn{}, flights: map[identity]*flight{}, aliases: map[identity]identity{},
		providers: map[provider.Engine]provider.Provider{}, projects: map[string]*workspace.Project{}, git: map[string]gitrepo.Settings{},
	}
	m.life, m.stop = context.WithCancel(context.Background())
	return m
}

// A Ref names one of the project's sandboxes.
type Ref struct {
	Tenant string
	Name   string
}

// Close leaves every sandbox, and gives up those that are still being made. A run calls [Manager.Finish]
// first. It can be repeated.
func (m *Manager) Close() error {
	m.mu.Lock()
	m.stop()
	m.mu.Unlock()
	for _, conn := range m.open() {
		conn.close()
	}
	m.tasks.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.strategies.Close()
	var err error
	for _, p := range m.providers {
		err = errors.Join(err, p.Close())
	}
	for _, project := range m.projects {
		project.Close()
	}
	clear(m.providers)
	return err
}

func (m *Manager) open() []*Conn {
	m.mu.Lock()
	defer m.mu.Unlock()
	boxes := make([]*Conn, 0, len(m.boxes))
	for _, conn := range m.boxes {
		boxes = append(boxes, conn)
	}
	return boxes
}

func (m *Manager) provider(engine provider.Engine) (provider.Provider, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p := m.providers[engine]; p != nil {
		return p, nil
	}
	p, err := m.options.Providers.Get(engine.Provider).Open(engine, m.options.Host)
	if err == nil {
		m.providers[engine] = p
	}
	return p, err
}

func (m *Manager) properties(e entry) provider.Properties {
	return m.options.Providers.Get(e.Engine.Provider).Properties
}

// Project returns the user's folder, or nil if the source is not one.
func (m *Manager) Project(cfg *config.Loaded) *workspace.Project {
	path := cfg.Config.Workspace.Source.Path
	if path == "" {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	key := path + "\x00" + cfg.SourceID
	if m.projects[key] == nil {
		m.projects[key] = workspace.NewProject(path, filepath.Join(cfg.Places.StateDir, "index"), m.options.Store.Records()).KnownAs(cfg.SourceID)
	}
	return m.projects[key]
}

// gitSettings returns the user's. A server's own are none of its tenants' business.
func (m *Manager) gitSettings(ctx context.Context, cfg *config.Loaded, tenant string) (gitrepo.Settings, error) {
	if tenant != "" {
		return gitrepo.Settings{}, nil
	}
	m.mu.Lock()
	settings, known := m.git[cfg.Places.Project]
	m.mu.Unlock()
	if known && !settings.Stale() {
		return settings, nil
	}
	settings, err := gitrepo.LoadSettings(ctx, cfg.Places.Project)
	if err == nil {
		m.mu.Lock()
		m.git[cfg.Places.Project] = settings
		m.mu.Unlock()
	}
	return settings, err
}

type progressKey struct{}

// WithProgress returns a context whose calls report slow steps, such as a first copy. Report is called
// often, from several goroutines, until ctx ends.
func WithProgress(ctx context.Context, report workspace.Progress) context.Context {
	if report == nil {
		return ctx
	}
	return context.WithValue(ctx, progressKey{}, workspace.Progress(func(step string, done, total int64) {
		if ctx.Err() == nil {
			report(step, done, total)
		}
	}))
}

func progressOf(ctx context.Context) workspace.Progress {
	if report, ok := ctx.Value(progressKey{}).(workspace.Progress); ok {
		return report
	}
	return func(string, int64, int64) {}
}
