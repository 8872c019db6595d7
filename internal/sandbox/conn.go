package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// IDVariable holds the key inside a sandbox.
const IDVariable = "SANDBOX_MCP_ID"

// A Conn is this process's connection to a running sandbox. It is safe for parallel use, and needs no
// closing. Once its session has ended, open the sandbox again.
type Conn struct {
	Info      // Root is where the workspace really is
	Session   *wire.Session
	Workspace *workspace.Workspace
	Guest     wire.GuestInfo // as of the connection

	manager  *Manager
	provider provider.Provider
	entry    entry
	folder   hostFolder
	hidden   atomic.Pointer[[]string] // the private paths of cfg
	git      atomic.Pointer[gitrepo.Settings]
	cfg      atomic.Pointer[config.Loaded]
	asked    atomic.Int64 // when a call last came for it
	built    bool         // this connection made the environment, and on_ready is still to run
	leave    func()       // releases its place among the sandbox's users

	restoreOnly atomic.Pointer[error]

	isSetUp atomic.Bool // the set-up has succeeded since the connection was made
	setupMu sync.Mutex
	setup   *setupRun // the latest on this connection

	setupSecrets atomic.Pointer[[]string]

	mu      sync.Mutex
	used    time.Time // as recorded
	sources []func(context.Context) (Env, error)
	notices []string
	hooks   *fileHooks
}

// Env is what a command needs besides the guest's own environment.
type Env struct {
	Vars    []string // NAME=value; the last of a name wins
	Secrets []string // values to mask
}

// AddEnv adds variables to those of every later command, on top of the configured ones.
func (b *Conn) AddEnv(source func(context.Context) (Env, error)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sources = append(b.sources, source)
}

// Env reads the secrets now.
func (b *Conn) Env(ctx context.Context) (Env, error) {
	w := &b.Config().Config.Workspace
	secrets, err := config.ResolveAll(w.Secrets)
	if err != nil {
		return Env{}, fmt.Errorf("workspace.secrets: %w", err)
	}
	env := Env{Secrets: slices.Collect(maps.Values(secrets))}
	for _, vars := range []map[string]string{w.Env, secrets, {IDVariable: b.Key}} {
		for _, name := range slices.Sorted(maps.Keys(vars)) {
			env.Vars = append(env.Vars, name+"="+vars[name])
		}
	}
	b.mu.Lock()
	sources := b.sources
	b.mu.Unlock()
	for _, source := range sources {
		more, err := source(ctx)
		if err != nil {
			return Env{}, err
		}
		env.Vars, env.Secrets = append(env.Vars, more.Vars...), append(env.Secrets, more.Secrets...)
	}
	return env, nil
}

// Config returns the configuration of the latest call.
func (b *Conn) Config() *config.Loaded { return b.cfg.Load() }

// RestoreOnly returns why the box must serve nothing but a restore, and mostly nil.
func (b *Conn) RestoreOnly() error {
	if cause := b.restoreOnly.Load(); cause != nil {
		return *cause
	}
	return nil
}

// Dir returns where commands start, relative to the workspace's root.
func (b *Conn) Dir() string {
	if cfg := b.Config(); cfg.Config.Workspace.Source.Path == cfg.Places.Project {
		return cfg.Places.Start
	}
	return ""
}

// Prepare runs before each call that reads or changes files. It returns lines for the call's result:
// what happened to the sandbox, and what happened in the project.
func (b *Conn) Prepare(ctx context.Context) ([]string, error) {
	if err := b.refreshGit(ctx); err != nil {
		return nil, err
	}
	notice, err := b.Workspace.Prepare(ctx)
	if err != nil {
		return nil, err
	}
	b.notify(notice)
	return b.Notices(), nil
}

// Ignore returns the user's global ignore patterns.
func (b *Conn) Ignore() []string { return b.git.Load().Ignore }

// refreshGit follows a change to the user's git settings.
func (b *Conn) refreshGit(ctx context.Context) error {
	if !b.git.Load().Stale() {
		return nil
	}
	git, err := b.manager.gitSettings(ctx, b.Config(), b.Tenant)
	if err != nil {
		return err
	}
	b.Workspace.SetIgnore(git.Ignore)
	e, err := b.manager.get(ctx, b.entry.identity)
	if err != nil || e == nil {
		return err
	}
	before := e.Home
	err = b.manager.furnish(ctx, b, e)
	if err == nil && e.Home != before {
		err = b.manager.amend(ctx, b.entry, func(recorded *entry) { recorded.Home = e.Home })
	}
	if err == nil {
		b.git.Store(&git)
	}
	return err
}

// Notices returns, once, what happened to the sandbox.
func (b *Conn) Notices() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	notices := b.notices
	b.notices = nil
	return notices
}

func (b *Conn) notify(notices ...string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.notices = append(b.notices, slices.DeleteFunc(notices, func(n string) bool { return n == "" })...)
}

func (b *Conn) configure(cfg *config.Loaded) {
	b.hidden.Store(new(cfg.PrivatePaths()))
	b.cfg.Store(cfg)
	b.Workspace.Configure(workspace.Settings{
		Rules: Rules(cfg), Steering: hostPaths(cfg),
		Manual: cfg.Config.Lifecycle.Snapshot != config.SnapshotEachChange,
	})
}

// hostCommands lists what the configuration has the host run.
func hostCommands(cfg *config.Loaded) [][]string {
	c := &cfg.Config
	commands := [][]string{c.Hooks.OnFile, c.Hooks.OnFileCreate, c.Hooks.OnFileChange, c.Hooks.OnFileDelete, c.Hooks.OnReady, c.Hooks.OnError, c.Hooks.OnDestroy}
	for _, tool := range c.Bridge.Tools {
		commands = append(commands, tool.Command)
	}
	for _, server := range c.Bridge.Servers {
		commands = append(commands, server.Command)
	}
	for _, strategy := range c.Strategies.Custom {
		commands = append(commands, strategy.Command)
	}
	return commands
}

func inProject(cfg *config.Loaded, word string) string {
	if filepath.IsAbs(word) {
		return word
	}
	return filepath.Join(cfg.Places.Project, word)
}

// hostPaths lists what the configuration has the host read or run in the project.
func hostPaths(cfg *config.Loaded) []string {
	var paths []string
	for _, word := range append(slices.Concat(hostCommands(cfg)...), cfg.Places.ConfigFile, cfg.Places.UserFile) {
		if path, inside := strings.CutPrefix(inProject(cfg, word), cfg.Config.Workspace.Source.Path+"/"); inside && tree.ValidPath(path) {
			paths = append(paths, path)
		}
	}
	return paths
}

func (b *Conn) alive() bool {
	select {
	case <-b.Session.Done():
		return false
	default:
		return true
	}
}

// lost asks a guest that was left alone for a moment whether it is still there. An engine reports the end
// of a connection late, and a call that another process's stop preceded must not fail for it.
func (b *Conn) lost(ctx context.Context) bool {
	const moment = 20 * time.Millisecond
	now := time.Now()
	return b.endIfDeleted(ctx) || now.Sub(time.Unix(0, b.asked.Swap(now.UnixNano()))) >= moment && b.Session.Lost(ctx)
}

// touch records that the sandbox is in use. That costs a sync, so it is done only now and then.
func (b *Conn) touch(ctx context.Context) {
	now := b.manager.options.Now()
	b.mu.Lock()
	due := now.Sub(b.used) > min(b.entry.IdleTimeout/10, time.Minute) && b.entry.IdleTimeout > 0 || now.Sub(b.used) > time.Minute
	if due {
		b.used = now
	}
	b.mu.Unlock()
	if !due {
		return
	}
	if err := b.manager.amend(ctx, b.entry, func(e *entry) { e.UsedAt = now }); err != nil && !errors.Is(err, context.Canceled) {
		b.manager.options.Log.Warn("could not record a sandbox's use", "sandbox", b.Name, "error", err)
	}
}

// close leaves the sandbox. It can be repeated.
func (b *Conn) close() {
	_ = b.Session.Close() // The guest notices either way.
	if b.leave != nil {
		b.leave()
	}
	m := b.manager
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.boxes[b.entry.identity] == b {
		delete(m.boxes, b.entry.identity)
	}
}
