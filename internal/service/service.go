// Package service is the one API under every door: MCP, the command line, the bridge and the review
// page. It knows none of them.
//
// Every action takes one path, which is in path.go: it is judged by the policy, approved at the gate, run,
// audited, and its result is masked. A method of [Service] only declares its operation, and gets the
// sandbox from the path once the gate has allowed it. What a sandbox itself asks of the host, at the proxy
// or the bridge, takes the same path through [Perform].
//
// No result or error holds a secret's value. The configuration is read again for each call, and a
// configuration, project or store that cannot be used fails each call, never [New].
//
// An action that waits for a person fails with a *gate.ApprovalError. After [Service.Approve], the same
// call runs.
package service

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/egress"
	"sandbox-mcp/internal/service/preview"
	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/support/errs"
)

// Options set up a [Service].
type Options struct {
	Flags config.Flags
	Log   *slog.Logger // nil discards

	// Run is set for a process whose end the lifecycle acts on: one that executes a command or a harness.
	Run bool
	// Serving is set for a server. That is a run too, and it cleans up on a timer.
	Serving bool
	// Shared is set for a server of many users. It is no run: its end is not the end of their work.
	Shared bool
	// Memory, if set, is the budget that the calls' heavy work and large results draw on.
	Memory *budget.Memory
	// Binary is the program that runs as the guest. Empty is this one.
	Binary string

	// OpenEndpoint, if set, is called for each new connection to a sandbox, before any command.
	OpenEndpoint func(context.Context, *Link) (Endpoint, error)
	// Removed, if set, is called when a sandbox's environment is gone for good.
	Removed func(context.Context, sandbox.Info, record.Store)
	// Publish, if set, makes a preview reachable, in place of a port on this machine's loopback.
	// The caller's Sandbox is that of the preview.
	Publish func(context.Context, Caller, preview.Target) (url string, err error)
	// Unpublish ends what Publish made of a port.
	Unpublish func(ctx context.Context, caller Caller, port int) error
}

// A Service is safe for parallel use.
type Service struct {
	options    Options
	run        string // owns the commands of a run; empty in any other process
	registries egress.Registries

	mu       sync.Mutex
	projects map[string]*project // by the caller's WorkDir
	closed   bool
}

// A project is a folder's configuration, and once a call needs it, its backend.
type project struct {
	config *config.Reloader
	logged atomic.Pointer[config.Loaded] // the configuration whose warnings are in the log

	mu      sync.Mutex
	backend *backend
	closed  bool
}

var errClosed = errs.Unavailable.Errorf("the server is shutting down; call again once it is back")

// New returns a service, which must be closed. It does no I/O.
func New(options Options) *Service {
	if options.Log == nil {
		options.Log = slog.New(slog.DiscardHandler)
	}
	s := &Service{options: options, projects: map[string]*project{}}
	if options.Run || options.Serving && !options.Shared {
		s.run = rand.Text()
	}
	return s
}

// Close finishes the run, and releases everything. It can be repeated.
func (s *Service) Close(ctx context.Context, outcome sandbox.Ending) error {
	s.mu.Lock()
	s.closed = true
	projects := slices.Collect(maps.Values(s.projects))
	clear(s.projects)
	s.mu.Unlock()
	var err error
	for _, p := range projects {
		p.mu.Lock()
		p.closed = true
		p.mu.Unlock()
		if p.backend != nil {
			err = errors.Join(err, p.backend.close(ctx, outcome))
		}
	}
	return err
}

func (s *Service) project(workDir string) (*project, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, errClosed
	}
	if known := s.projects[workDir]; known != nil {
		return known, nil
	}
	flags := s.options.Flags
	if workDir != "" {
		flags.WorkDir = workDir
	}
	places, err := config.Locate(flags)
	if err != nil {
		return nil, err
	}
	s.projects[workDir] = &project{config: config.NewReloader(places)}
	return s.projects[workDir], nil
}

// current also logs the warnings of a configuration that is new.
func (s *Service) current(workDir string) (*project, *config.Loaded, error) {
	p, err := s.project(workDir)
	if err != nil {
		return nil, nil, err
	}
	loaded, err := p.config.Current()
	if err == nil && p.logged.Swap(loaded) != loaded && s.options.Serving {
		for _, warning := range loaded.Warnings {
			s.options.Log.Warn(warning)
		}
		if loaded.Stale != "" {
			s.options.Log.Warn(loaded.Stale)
		}
	}
	return p, loaded, err
}

// Config returns the configuration that holds for a caller now.
func (s *Service) Config(caller Caller) (*config.Loaded, error) {
	_, loaded, err := s.current(caller.WorkDir)
	return loaded, err
}

// HasProject reports false if a start in workDir, or with "" in the server's own folder, finds only / or
// the home folder where it needs a project.
func (s *Service) HasProject(workDir string) bool {
	_, loaded, err := s.current(workDir)
	return err != nil || loaded.CheckProject() == nil
}

// Store opens the configured store, which stays the service's.
func (s *Service) Store(ctx context.Context, caller Caller) (*store.Store, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return nil, err
	}
	return c.backend.store, nil
}

// Disconnect tells other clients that the one with this id has gone. [Service.Close] does so for all.
func (s *Service) Disconnect(caller Caller) {
	if p, err := s.project(caller.WorkDir); err == nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.backend != nil {
			p.backend.locks.release(func(name string) bool { return name == clientLock(caller.ClientID) })
			p.backend.told.forget(caller.ClientID)
		}
	}
}
