package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/poll"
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

	manager    *Manager
	provider   provider.Provider
	record     record // as of the connection
	leaveUsers func() // releases usersLock

	quota wire.Quota // that the guest has; the sandbox's lock guards it

	// The guest's state folder, if that is on this machine, and what was there at the connection.
	statePath   string
	stateFolder fs.FileInfo

	cfg         atomic.Pointer[config.Loaded]
	hidden      atomic.Pointer[[]string] // the private paths of cfg
	container   atomic.Pointer[containerEnv]
	git         atomic.Pointer[gitrepo.Settings]
	lastOpened  atomic.Int64 // in nanoseconds
	restoreOnly atomic.Pointer[error]

	isSetUp      atomic.Bool // the set-up has succeeded since the connection was made
	setupMu      sync.Mutex
	setup        *setupRun // the latest on this connection
	setupSecrets atomic.Pointer[[]string]

	mu        sync.Mutex
	usedAt    time.Time // as recorded
	notices   []string
	fileWatch *fileWatch
	homeSaver *homeSaver
}

// Env is what a command needs besides the guest's own environment.
type Env struct {
	Vars    []string // NAME=value; the last of a name wins
	Secrets []string // values to mask
}

// Env returns the configured variables, and reads the secrets now.
func (c *Conn) Env() (Env, error) {
	w := &c.Config().Config.Workspace
	secrets, err := config.ResolveAll(w.Secrets)
	if err != nil {
		return Env{}, fmt.Errorf("workspace.secrets: %w", err)
	}
	container := c.container.Load()
	env := Env{Secrets: slices.AppendSeq(slices.Clone(container.secrets), maps.Values(secrets))}
	for _, vars := range []map[string]string{container.vars(), w.Env, secrets, {IDVariable: c.Key}} {
		for _, name := range slices.Sorted(maps.Keys(vars)) {
			env.Vars = append(env.Vars, name+"="+vars[name])
		}
	}
	return env, nil
}

// Config returns the configuration of the latest call.
func (c *Conn) Config() *config.Loaded { return c.cfg.Load() }

// RestoreOnly returns why the sandbox must serve nothing but a restore, or nil.
func (c *Conn) RestoreOnly() error {
	if cause := c.restoreOnly.Load(); cause != nil {
		return *cause
	}
	return nil
}

// Prepare runs before each call that reads or changes files. It returns lines for the call's result:
// what happened to the sandbox, and what happened in the project.
func (c *Conn) Prepare(ctx context.Context) (workspace.Prepared, error) {
	if err := c.refreshGitConfig(ctx); err != nil {
		return workspace.Prepared{}, err
	}
	prepared, err := c.Workspace.Prepare(ctx)
	if err != nil {
		return workspace.Prepared{}, err
	}
	prepared.Notes = append(c.Notices(), prepared.Notes...)
	return prepared, nil
}

// Ignore returns the user's global ignore patterns.
func (c *Conn) Ignore() []string { return c.git.Load().Ignore }

// Notices returns, once, what happened to the sandbox.
func (c *Conn) Notices() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	notices := c.notices
	c.notices = nil
	return notices
}

func (c *Conn) notify(notices ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.notices = append(c.notices, slices.DeleteFunc(notices, func(n string) bool { return n == "" })...)
}

func (c *Conn) configure(cfg *config.Loaded) {
	c.hidden.Store(new(cfg.PrivatePaths()))
	c.cfg.Store(cfg)
	c.Workspace.Configure(workspace.Settings{
		Rules: c.Rules(), Steering: hostPaths(cfg),
		Manual: cfg.Config.Lifecycle.Snapshot != config.SnapshotEachChange,
	})
}

func (c *Conn) alive() bool { return !poll.Closed(c.Session.Done()) }

// fits reports whether the connection can serve a call under a configuration as it is.
func (c *Conn) fits(cfg *config.Loaded) bool {
	if c.Config() != cfg || !c.alive() || c.RestoreOnly() != nil {
		return false
	}
	r := c.record
	r.Hidden = *c.hidden.Load()
	return slices.Equal(r.Protected, readOnlyPaths(cfg, r.Bind)) && (c.Unisolated || slices.Equal(r.Covered, coveredPaths(r, c.provider)))
}

type withoutPingKey struct{}

// WithoutPing returns a context in which opening a sandbox does not check that a present connection is alive. It is for
// a caller who begins with a harmless call of its own, and opens the sandbox again after [wire.ErrLost].
func WithoutPing(ctx context.Context) context.Context {
	return context.WithValue(ctx, withoutPingKey{}, true)
}

// lost reports whether the guest is gone although its session looks alive. An engine reports the end of a
// connection late, and a call must not fail because another process stopped the sandbox before it. So this
// asks the guest, unless the last call came just now.
func (c *Conn) lost(ctx context.Context) bool {
	const justNow = 20 * time.Millisecond
	if c.endIfDeleted(ctx) || c.disowned(ctx) {
		return true
	}
	// A set-up would come before the caller's own call, and is not repeated.
	if ctx.Value(withoutPingKey{}) != nil && !c.SetupDue() {
		return false
	}
	now := time.Now()
	last := time.Unix(0, c.lastOpened.Swap(now.UnixNano()))
	return now.Sub(last) >= justNow && c.Session.Lost(ctx)
}

// endIfDeleted ends a guest whose folder was deleted under it, and reports whether it did. No provider can
// reach such a guest any more, and its workspace looks as if the agent had emptied it.
func (c *Conn) endIfDeleted(ctx context.Context) bool {
	if c.stateFolder == nil {
		return false
	}
	now, err := os.Stat(c.statePath)
	deleted := errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(c.stateFolder, now)
	if deleted {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), askTimeout)
		defer cancel()
		_, _ = wire.Shutdown.Call(ctx, c.Session, wire.None{}) // It may have ended already.
	}
	return deleted
}

// recordUse records that the sandbox is in use. That costs a sync, so it is done only now and then.
func (c *Conn) recordUse(ctx context.Context) {
	m, interval := c.manager, time.Minute
	if c.record.IdleTimeout > 0 {
		interval = min(interval, c.record.IdleTimeout/10)
	}
	now := m.options.Now()
	c.mu.Lock()
	due := now.Sub(c.usedAt) > interval
	if due {
		c.usedAt = now
	}
	c.mu.Unlock()
	if !due {
		return
	}
	if err := m.records.update(ctx, c.record, func(r *record) { r.UsedAt = now }); err != nil && !errors.Is(err, context.Canceled) {
		m.options.Log.Warn("could not record a sandbox's use", "sandbox", c.Name, "error", err)
	}
}

// currentRecord returns the record as it is now, or errInterrupted if the sandbox no longer has this environment.
func (c *Conn) currentRecord(ctx context.Context) (*record, error) {
	r, err := c.manager.records.get(ctx, c.record.identity)
	if err == nil && (r == nil || r.Build != c.record.Build) {
		err = errInterrupted
	}
	return r, err
}

// close leaves the sandbox. It can be repeated.
func (c *Conn) close() {
	_ = c.Session.Close() // The guest notices either way.
	if c.leaveUsers != nil {
		c.leaveUsers()
	}
	c.manager.connections.remove(c)
}

func (c *Conn) closeIfFailed(err *error) {
	if *err != nil {
		c.close()
	}
}
