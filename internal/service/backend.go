package service

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/config/secrets"
	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/credentials"
	"sandbox-mcp/internal/service/egress"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/service/preview"
	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/workspace"
)

const (
	// firstCleanUp comes soon, so that servers which never live long still clean up.
	firstCleanUp = 10 * time.Second
	// tidyGrace is how long the timer leaves an object that nothing refers to.
	tidyGrace = time.Hour
)

// A backend is a project's open store, and all that uses it.
type backend struct {
	service  *Service
	config   *config.Reloader
	opened   config.Store // the settings that the store was opened with
	store    *store.Store
	gate     *gate.Gate
	manager  *sandbox.Manager
	locks    *lockSet
	holds    *holds
	late     lateRecordings
	previews preview.Set
	secrets  secrets.List
	told     toldNotes
	writers  writerCounts
	patches  pagedPatches
	reviews  reviewCache
	saved    sync.Map    // the ids of the histories that are known to have no [unsaved] record
	replaces atomic.Bool // it replaces one whose state folder was deleted, and no result has said so yet

	recognition recognition
	credentials *credentials.Keeper
	gitTurns    *budget.Budget

	mu         sync.Mutex
	links      map[*sandbox.Conn]*Link
	envFiles   map[sandbox.Ref]*sandboxEnvFiles
	envReaders map[*workspace.Project]*envfile.Reader

	life      context.Context // of the proxies and the checkpoints
	stop      context.CancelFunc
	stopTimer context.CancelFunc
	timer     sync.WaitGroup
	tasks     sync.WaitGroup
}

// backendOf tries again on each call for as long as the store cannot be opened.
func (s *Service) backendOf(ctx context.Context, p *project, loaded *config.Loaded) (*backend, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, errClosed
	}
	replaces := p.dropIfDeleted(ctx)
	if p.backend != nil {
		return p.backend, nil
	}
	settings := loaded.Config.Store
	opened, err := store.Open(ctx, store.Options{Dir: loaded.Places.StateDir, Database: settings.Database, Blobs: settings.Blobs})
	if err != nil {
		return nil, err
	}
	b := &backend{
		service: s, config: p.config, opened: settings, store: opened, gate: gate.New(opened.Records(), opened.Audit()),
		locks: &lockSet{records: opened.Records(), unlocks: map[string]func(){}},
		holds: &holds{taken: map[string]string{}}, gitTurns: budget.New(gitTurns, gitTurnsEach),
		links: map[*sandbox.Conn]*Link{}, envFiles: map[sandbox.Ref]*sandboxEnvFiles{}, envReaders: map[*workspace.Project]*envfile.Reader{},
	}
	b.replaces.Store(replaces)
	b.manager = sandbox.NewManager(sandbox.Options{
		Store: opened, Providers: Providers, Host: hostOf(loaded, s.options.Binary), Run: s.run, Shared: s.options.Shared, Removed: b.removed, Secrets: &b.secrets, Log: s.options.Log,
		Config: p.config.Current, Memory: s.options.Memory,
	})
	b.previews.Listen = func(address string) (net.Listener, error) { return egress.Listen(loaded.Places.StateDir, address) }
	b.life, b.stop = context.WithCancel(context.Background())
	b.credentials = credentials.NewKeeper(b.life, opened.Records(), &b.secrets)
	ticking, stopTimer := context.WithCancel(b.life)
	b.stopTimer = stopTimer
	if s.options.Serving {
		b.timer.Go(func() { b.cleanUpOnTimer(ticking, loaded) })
		b.timer.Go(func() { b.markOnTimer(ticking) })
	}
	p.backend = b
	return b, nil
}

func (b *backend) close(ctx context.Context, outcome sandbox.Ending) error {
	// A client that restarts its server gets its sandbox back without waiting for the last checkpoint.
	b.locks.release(func(name string) bool { return strings.HasPrefix(name, agentLocks) })
	b.previews.Close()
	b.stopTimer()
	b.timer.Wait()
	var err error
	if b.store.Deleted() {
		b.manager.Abandon(ctx)
	} else {
		b.finishRecordings(ctx)
		current, errConfig := b.config.Current()
		if errConfig != nil {
			current = nil
		}
		err = b.manager.Finish(ctx, outcome, current)
	}
	// Someone who uses only the command line has no server, and so no timer.
	if b.service.options.Run && !b.service.options.Serving && !outcome.Aborted && b.store.TidyDue(ctx) {
		if loaded, err := b.config.Current(); err == nil {
			b.cleanUp(ctx, loaded)
		}
	}
	err = errors.Join(err, b.manager.Close())
	b.stop()
	b.tasks.Wait()
	return errors.Join(err, b.store.Close())
}

// scopeOf leaves out the folder of a server whose source is not one, as that differs between replicas.
func scopeOf(loaded *config.Loaded, ref sandbox.Ref) gate.Scope {
	scope := gate.Scope{Tenant: ref.Tenant, Project: loaded.ProjectID, Sandbox: ref.Name}
	if ref.Tenant != "" {
		scope.Project = loaded.Places.Project
		if loaded.Config.Workspace.Source.Path == "" {
			scope.Project = ""
		}
	}
	return scope
}

// removed is the [sandbox.Options.Removed] of the manager.
func (b *backend) removed(ctx context.Context, info sandbox.Info, destroyed bool) {
	b.previews.CloseSandbox(info.Key)
	b.late.forget(info)
	if b.service.options.Removed != nil {
		b.service.options.Removed(ctx, info, b.store.Records())
	}
	b.forgetUnsaved(ctx, info)
	loaded, err := b.config.Current()
	if err == nil {
		// Clean-up reaches other projects too, whose sandboxes may have the same names.
		scope := gate.Scope{Tenant: info.Tenant, Project: info.Project, Sandbox: info.Name}
		if ours, _ := b.manager.Reader.History(ctx, loaded, info.Ref); ours.ID() == info.History {
			b.forgetEnvFiles(info.Ref)
			scope = scopeOf(loaded, info.Ref)
		} else if info.Project == "" {
			return
		}
		err = b.gate.Forget(ctx, scope)
		if destroyed { // What its commands printed may show its files or its home folder.
			err = errors.Join(err, b.store.Audit().DropOutput(ctx, scope.Tenant, scope.Project, scope.Sandbox))
		}
	}
	if err != nil {
		b.service.options.Log.Warn("the approvals or the output of a removed sandbox were not dropped", "sandbox", info.Name, "error", err)
	}
}

func (b *backend) cleanUpOnTimer(ctx context.Context, loaded *config.Loaded) {
	for wait := min(firstCleanUp, sandbox.CleanUpInterval(loaded)); poll.Sleep(ctx, wait) == nil; wait = sandbox.CleanUpInterval(loaded) {
		if newer, err := b.config.Current(); err == nil {
			loaded = newer
		}
		b.cleanUp(ctx, loaded)
	}
}

// markOnTimer shows copies of the store that it is in use. Clean-up does so too, but may fail first or take long.
func (b *backend) markOnTimer(ctx context.Context) {
	for poll.Sleep(ctx, time.Minute) == nil && !b.store.Deleted() {
		_ = b.store.Mark(ctx) // Clean-up logs the same failure.
	}
}

func (b *backend) cleanUp(ctx context.Context, loaded *config.Loaded) {
	if b.store.Deleted() {
		return // Its records must not decide about the sandboxes of a new state folder.
	}
	cleaned, err := b.manager.Cleaner.CleanUp(ctx, loaded, sandbox.CleanUpOptions{Timer: true})
	if err == nil {
		_, err = b.store.Tidy(ctx, tidyGrace)
	}
	if ctx.Err() == nil && (err != nil || len(cleaned.Notes) > 0) {
		b.service.options.Log.Warn("clean-up was not complete", "error", err, "notes", cleaned.Notes)
	}
}

// dropIfDeleted closes a backend whose state folder was deleted, so that the call opens a new one. p.mu is held.
func (p *project) dropIfDeleted(ctx context.Context) (dropped bool) {
	if p.backend != nil && p.backend.store.Deleted() {
		_ = p.backend.close(ctx, sandbox.Ending{}) // Nothing of it can be kept.
		p.backend = nil
		return true
	}
	return false
}

// noteDeletion tells one result that the state folder was deleted.
func (c *call) noteDeletion() {
	if c.backend.replaces.Swap(false) {
		c.note(fmt.Sprintf("The %s was deleted or moved, and the checkpoints and sandboxes in it are gone, with any work that was not applied. "+
			"A new one is in use. The project is unharmed.", c.stateFolder()))
	}
}

// blameDeletion replaces an error that came of the state folder's deletion during the call.
func (c *call) blameDeletion(err error) error {
	if err == nil || errors.Is(err, context.Canceled) || !c.backend.store.Deleted() {
		return err
	}
	return errs.Unavailable.Errorf("the %s was deleted or moved during the call; call again, which starts with a new one", c.stateFolder())
}

func (c *call) stateFolder() string {
	if c.caller.Remote {
		return "state folder of the server"
	}
	return "state folder " + c.loaded.Places.StateDir
}

// recognition is what a backend has found out about which project its folder is.
type recognition struct {
	mu      sync.Mutex
	checked atomic.Pointer[config.Loaded] // the last configuration that was looked at
	notice  atomic.Pointer[string]        // until a result has carried it
}

// recognize returns the configuration with the right ids for the project, which may have moved. A folder
// that comes or goes makes a new configuration, so most calls have nothing to do.
func (b *backend) recognize(ctx context.Context, loaded *config.Loaded) (*config.Loaded, error) {
	r := &b.recognition
	if r.checked.Load() == loaded {
		return loaded, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	loaded, err := b.config.Current()
	if err != nil || r.checked.Load() == loaded {
		return loaded, err
	}
	notice, err := b.manager.Moves.Recognize(ctx, loaded)
	if err != nil {
		return nil, err
	}
	if loaded, err = b.config.Current(); err != nil {
		return nil, err
	}
	last := r.checked.Load()
	moved := last != nil && last.Places.Project != loaded.Places.Project
	if moved && notice == "" { // Another process has seen to the sandboxes.
		notice = sandbox.MovedNotice(last.Places.Project, loaded.Places.Project)
	}
	if notice != "" {
		r.notice.Store(&notice)
	}
	if last == nil || moved {
		b.manager.Projects.Recover(ctx, loaded)
	}
	r.checked.Store(loaded)
	return loaded, nil
}

// noteMove tells a person or their agent, once, what became of the project's folder.
func (c *call) noteMove() {
	if !c.caller.User && !c.caller.Holds {
		return
	}
	if notice := c.backend.recognition.notice.Swap(nil); notice != nil {
		c.note(*notice)
	}
}

// An AdoptResult names the sandboxes that a folder has taken over.
type AdoptResult struct {
	Sandboxes []string `json:"sandboxes"`
}

// Adopt makes the caller's folder the project that was at former, for when that could not be told.
func (s *Service) Adopt(ctx context.Context, caller Caller, former string) (AdoptResult, error) {
	c, err := s.newOperatorCall(ctx, caller)
	if err != nil {
		return AdoptResult{}, err
	}
	if err := c.loaded.CheckProject(); err != nil {
		return AdoptResult{}, err
	}
	names, err := c.backend.manager.Moves.Adopt(ctx, c.loaded, former)
	return AdoptResult{names}, err
}
