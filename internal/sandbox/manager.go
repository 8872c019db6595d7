// Package sandbox manages sandboxes over their whole life, on any provider.
//
// A sandbox is a name, its history, and at most one environment. The environment can be replaced: one that
// is lost, idle or out of date comes back from the newest checkpoint. Any number of processes may manage the
// same sandboxes at once, through the store. The environments of other stores are left alone (owner.go).
//
// A sandbox comes up in one way. [Manager.Open] returns the connection if it is still good. Otherwise it
// takes the sandbox's lock, works out a plan from the record and the configuration (plan.go), and carries
// that out (ensure.go).
//
// It goes down in three ways (teardown.go). Stop ends the processes. Evict saves the work and deletes the
// environment. Destroy also deletes the history, and is the only one that gives up work: only
// [Manager.Destroy] and a lifecycle that says so lead to it.
package sandbox

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/config/secrets"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/store/checkpoint"
	recordstore "sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
)

// A Store holds what the processes share.
type Store interface {
	Records() recordstore.Store
	Checkpoints(tenant string) checkpoint.Store
	Identity(ctx context.Context) (recordstore.Identity, error)
	Replaces(ctx context.Context, place string) bool
	TakeOver(ctx context.Context, force bool, first func() error) error
}

// Options set up a Manager. For [Manager.Key], Store and Removed may be nil.
type Options struct {
	Store     Store
	Providers provider.Kinds
	Host      provider.Host
	Secrets   *secrets.List // what to mask for hooks; nil is a list of the manager's own

	// Removed drops what must go with an environment, such as approvals and tokens. It is called when a sandbox is
	// destroyed, or is evicted by clean-up or by a change of strategy. The sandbox's lock is held, so no new
	// sandbox can have the name yet.
	Removed func(ctx context.Context, info Info, destroyed bool)

	// Run is a random id for a process that is a run: a server, or a command that executes something.
	// Give it as the Owner of commands, so that an abort ends them.
	Run string

	// Shared is for a team's server. It is no run, but takes a last checkpoint as it leaves.
	Shared bool

	// Memory, if set, is the budget for the work that no call asks for.
	Memory *budget.Memory

	// System is this machine's, in the form of [wire.System]. "" is the real one.
	System string

	// Config returns the present configuration, for the limit on a tenant's history. Nil sets none.
	Config func() (*config.Loaded, error)

	Now func() time.Time // nil is the real clock
	Log *slog.Logger     // nil discards
}

// A Manager is safe for parallel use. Each call takes the configuration that holds at that moment.
// The Manager brings sandboxes up, and coordinates its parts. Each part keeps its own state, and knows only the parts
// that [NewManager] makes before it.
type Manager struct {
	Projects *Projects
	Moves    Moves
	Reader   *Reader
	Cleaner  *Cleaner

	options     Options
	tasks       *tasks
	engines     *engines
	records     records
	connections *connections
	limits      *historyLimits
	homes       homes
	views       *views
	hooks       *hooks
	spares      *spares
	owner       *owner
	finder      *finder
	teardown    *teardown
}

// NewManager does no I/O.
func NewManager(options Options) *Manager {
	if options.Now == nil {
		options.Now = time.Now
	}
	options.System = cmp.Or(options.System, wire.System)
	options.Log = cmp.Or(options.Log, slog.New(slog.DiscardHandler))
	store, now, log := options.Store, options.Now, options.Log
	m := &Manager{options: options, tasks: newTasks()}
	m.engines = &engines{kinds: options.Providers, host: options.Host, opened: map[provider.Engine]provider.Provider{}}
	m.records = records{store: store, engines: m.engines}
	m.connections = newConnections(m.tasks)
	m.limits = &historyLimits{store: store, records: m.records, config: options.Config, tasks: m.tasks, log: log}
	m.homes = homes{admitter: m.limits.admitter, store: store, engines: m.engines}
	m.views = &views{log: log}
	m.hooks = &hooks{secrets: cmp.Or(options.Secrets, &secrets.List{}), now: now, log: log, tasks: m.tasks}
	m.spares = &spares{records: m.records, tasks: m.tasks, now: now, log: log}
	m.owner = &owner{store: store, records: m.records, engines: m.engines, now: now, log: log}
	m.finder = &finder{records: m.records, engines: m.engines, owner: m.owner, aliases: map[identity]identity{}}
	m.Projects = newProjects(m.records, m.limits, log)
	m.Moves = Moves{store: store, records: m.records}
	m.Reader = &Reader{
		records: m.records, engines: m.engines, connections: m.connections, projects: m.Projects, views: m.views,
		owner: m.owner, finder: m.finder, now: now,
	}
	m.teardown = &teardown{
		records: m.records, engines: m.engines, connections: m.connections, projects: m.Projects, views: m.views,
		homes: m.homes, hooks: m.hooks, removed: options.Removed,
	}
	m.Cleaner = &Cleaner{
		records: m.records, engines: m.engines, connections: m.connections, owner: m.owner, reader: m.Reader,
		teardown: m.teardown, memory: options.Memory, now: now,
	}
	return m
}

// Close leaves every sandbox, and gives up those that are still being made. A run calls [Manager.Finish]
// first. It can be repeated.
func (m *Manager) Close() error {
	m.tasks.close()
	m.views.programs.Close()
	m.Projects.close()
	return m.engines.close()
}

// A Ref names one of the project's sandboxes.
type Ref struct {
	Tenant string
	Name   string
}

type progressKey struct{}

// WithProgress returns a context whose calls report slow steps, such as a first copy. Report is called
// often, from several goroutines, until ctx ends.
func WithProgress(ctx context.Context, report workspace.Progress) context.Context {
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

var errShuttingDown = errs.Unavailable.Errorf("the server is shutting down; call again once it is back")

// tasks owns the manager's goroutines. They outlast the call that starts them, but not the manager.
type tasks struct {
	life    context.Context
	end     context.CancelFunc
	mu      sync.Mutex // keeps start from adding to running while close waits for it
	running sync.WaitGroup
}

func newTasks() *tasks {
	t := &tasks{}
	t.life, t.end = context.WithCancel(context.Background())
	return t
}

// start runs a task with the values of ctx. The task's context ends with the manager, or with cancel.
func (t *tasks) start(ctx context.Context, task func(context.Context)) (cancel context.CancelCauseFunc, _ error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.life.Err() != nil {
		return nil, errShuttingDown
	}
	ctx, cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	t.running.Go(func() {
		defer cancel(nil)
		defer context.AfterFunc(t.life, func() { cancel(errShuttingDown) })()
		task(ctx)
	})
	return cancel, nil
}

func (t *tasks) close() {
	t.mu.Lock()
	t.end()
	t.mu.Unlock()
	t.running.Wait()
}
