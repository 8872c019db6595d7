package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

const toolSandbox = "sandbox"

func describeSandbox(info sandbox.Info) Sandbox {
	return Sandbox{
		Name: info.Name, Key: info.Key, Provider: info.Provider, Status: info.Status, Processes: info.Processes, Unisolated: info.Unisolated,
		Image: info.Image, Pool: info.Pool, Lifecycle: info.Lifecycle, Labels: info.Labels, Root: info.Root,
		CreatedAt: info.CreatedAt, LastUsedAt: info.UsedAt, Limits: Limits(info.Limits), Notes: Notes{info.Notes},
	}
}

// String names the limits that are set.
func (l Limits) String() string {
	var named []string
	if l.Memory > 0 {
		named = append(named, "memory "+text.Size(l.Memory))
	}
	if l.CPUs > 0 {
		named = append(named, fmt.Sprintf("cpus %g", l.CPUs))
	}
	if l.PIDs > 0 {
		named = append(named, fmt.Sprintf("pids %d", l.PIDs))
	}
	return strings.Join(named, ", ")
}

// List lists the project's sandboxes, and starts none.
func (s *Service) List(ctx context.Context, caller Caller, request ListRequest) (ListResult, error) {
	caller.Holds = false // A list needs no sandbox.
	return perform(ctx, s, caller, toolSandbox, Target{}, func(c *call) (ListResult, error) {
		infos, notes, err := c.backend.manager.List(ctx, c.loaded, sandbox.Filter{Tenant: caller.Tenant, Pool: request.Pool, Labels: request.Labels})
		result := ListResult{Sandboxes: make([]Sandbox, len(infos)), Notes: Notes{notes}}
		for i, info := range infos {
			if result.Sandboxes[i] = describeSandbox(info); request.DiskUse && err == nil {
				result.Sandboxes[i].DiskBytes, err = c.diskUse(ctx, info)
			}
		}
		return result, err
	})
}

// Create makes a sandbox from the source. With no name it makes one up.
func (s *Service) Create(ctx context.Context, caller Caller, request CreateRequest) (Sandbox, error) {
	return perform(ctx, s, caller, toolSandbox, Target{request.Name}, func(c *call) (Sandbox, error) {
		if err := c.loaded.CheckProject(); err != nil {
			return Sandbox{}, err
		}
		if err := c.pass(ctx, unjudged("create "+request.Name)); err != nil {
			return Sandbox{}, err
		}
		if err := c.holdSandbox(ctx, request.Name); err != nil {
			return Sandbox{}, err
		}
		conn, err := c.backend.manager.Create(c.reporting(ctx), c.loaded, sandbox.Ref{Tenant: caller.Tenant, Name: request.Name}, sandbox.Choices{
			Pool: request.Pool, Image: request.Image, Lifecycle: request.Lifecycle, IdleTimeout: request.IdleTimeout, Labels: request.Labels,
		})
		if err != nil {
			return Sandbox{}, err
		}
		return c.made(ctx, conn)
	})
}

// Fork makes a sandbox from a checkpoint of another.
func (s *Service) Fork(ctx context.Context, caller Caller, request ForkRequest) (Sandbox, error) {
	return perform(ctx, s, caller, toolSandbox, request.Target, func(c *call) (Sandbox, error) {
		if err := c.enter(ctx, unjudged(fmt.Sprintf("fork %s as %s", cmp.Or(request.Checkpoint, workspace.NameNow), request.Name))); err != nil {
			return Sandbox{}, err
		}
		if err := c.holdSandbox(ctx, request.Name); err != nil {
			return Sandbox{}, err
		}
		choices := sandbox.Choices{Pool: request.Pool, Lifecycle: request.Lifecycle}
		conn, err := c.backend.manager.Fork(c.reporting(ctx), c.loaded, c.conn, request.Checkpoint, request.Name, choices)
		if err != nil {
			return Sandbox{}, err
		}
		return c.made(ctx, conn)
	})
}

// made sets a new sandbox up.
func (c *call) made(ctx context.Context, conn *sandbox.Conn) (Sandbox, error) {
	c.use(conn)
	c.setupNeed = sandbox.SetupRequired
	if err := c.setUp(ctx); err != nil {
		return Sandbox{}, fmt.Errorf("the sandbox %q was made, but %w", conn.Name, err)
	}
	return describeSandbox(conn.Info), nil
}

// Info describes a sandbox, and starts none that exists.
func (s *Service) Info(ctx context.Context, caller Caller, target Target) (Sandbox, error) {
	return perform(ctx, s, caller, toolSandbox, target, func(c *call) (Sandbox, error) {
		described, err := c.inspect(ctx)
		if errors.Is(err, errs.NotFound) && c.mayCreate() && (!caller.User || c.name == DefaultSandbox) {
			return c.start(ctx)
		}
		return described, err
	})
}

func (c *call) inspect(ctx context.Context) (Sandbox, error) {
	info, err := c.backend.manager.Inspect(ctx, c.loaded, c.ref())
	if err != nil {
		return Sandbox{}, err
	}
	described := describeSandbox(info)
	if c.caller.User { // It reads every folder, and an agent has du.
		described.DiskBytes, err = c.diskUse(ctx, info)
	}
	return described, err
}

func (c *call) diskUse(ctx context.Context, info sandbox.Info) (int64, error) {
	history, errHistory := c.backend.store.HistoryUse(ctx, info.Tenant, info.Thread)
	files, errFiles := c.backend.manager.DiskUse(ctx, c.loaded, info.Ref)
	return history + files, errors.Join(errHistory, errFiles)
}

// Start starts a sandbox that is stopped, and runs a set-up that has not succeeded.
func (s *Service) Start(ctx context.Context, caller Caller, target Target) (Sandbox, error) {
	return perform(ctx, s, caller, toolSandbox, target, func(c *call) (Sandbox, error) { return c.start(ctx) })
}

func (c *call) start(ctx context.Context) (Sandbox, error) {
	c.setupNeed = sandbox.SetupRequired
	if err := c.enter(ctx, unjudged("start")); err != nil {
		return Sandbox{}, err
	}
	return c.inspect(ctx)
}

// Stop ends a sandbox's processes and keeps its files.
func (s *Service) Stop(ctx context.Context, caller Caller, target Target) (Sandbox, error) {
	return perform(ctx, s, caller, toolSandbox, target, func(c *call) (Sandbox, error) {
		if err := c.pass(ctx, unjudged("stop")); err != nil {
			return Sandbox{}, err
		}
		info, err := c.backend.manager.Stop(ctx, c.loaded, c.ref())
		if err == nil {
			c.backend.previews.CloseSandbox(info.Key) // They would end a moment after the call.
		}
		return describeSandbox(info), err
	})
}

// Destroy removes a sandbox and its history.
func (s *Service) Destroy(ctx context.Context, caller Caller, request DestroyRequest) (Sandbox, error) {
	return perform(ctx, s, caller, "destroy", request.Target, func(c *call) (Sandbox, error) {
		action := unjudged(c.name + " and its history")
		if !caller.User || !request.Force {
			if err := c.guardWork(ctx, &action); err != nil {
				return Sandbox{}, err
			}
		}
		if err := c.pass(ctx, action); err != nil {
			return Sandbox{}, err
		}
		info, err := c.backend.manager.Destroy(ctx, c.loaded, c.ref())
		info.Status = StatusDestroyed
		return describeSandbox(info), err
	})
}

// guardWork makes an action ask if it would lose unapplied work, or if that cannot be known.
func (c *call) guardWork(ctx context.Context, action *gate.Action) error {
	work, err := c.backend.manager.Unapplied(ctx, c.loaded, c.ref())
	var loss string
	switch {
	case errors.Is(err, errs.NotFound) || ctx.Err() != nil:
		return cmp.Or(err, ctx.Err())
	case err != nil:
		loss = fmt.Sprintf("work that may not be applied (%v)", err)
	case !work.Any():
		return nil
	default:
		loss = describeWork(work)
	}
	if c.caller.User {
		return errs.Conflict.Errorf("the sandbox %q has %s; keep it with apply, or give it up with --force", c.name, loss)
	}
	thread, _ := c.history(ctx)
	head, _ := thread.Recent(ctx, 1) // without it the approval is still bound to the paths
	parts := []string{fmt.Sprint(work)}
	for _, newest := range head {
		parts = append(parts, newest.Root.String())
	}
	action.Verdict, action.Digest = policy.Verdict{}.MustAsk(action.Subject, "would lose "+loss), gate.Digest(parts...)
	return nil
}

func describeWork(work workspace.Work) string {
	const commits = "commits or stashes"
	if worktrees := work.Worktrees; len(worktrees) > 0 {
		described := fmt.Sprintf("uncommitted work in %s outside the workspace (%s), which apply sees only once it is committed", text.Count(len(worktrees), "git worktree"), some(worktrees))
		work.Worktrees = nil
		if work.Any() {
			described = describeWork(work) + ", and " + described
		}
		return described
	}
	if len(work.Changed) == 0 {
		return "unapplied " + commits
	}
	paths := make([]string, len(work.Changed))
	for i, change := range work.Changed {
		paths[i] = change.Path
	}
	described := fmt.Sprintf("unapplied work in %s (%s)", text.Count(len(paths), "file"), some(paths))
	if work.Git {
		described += " and " + commits
	}
	return described
}

// Key computes a sandbox's key without reading any state.
func (s *Service) Key(ctx context.Context, caller Caller, target Target) (string, error) {
	loaded, err := s.Config(caller)
	if err != nil {
		return "", err
	}
	manager := sandbox.NewManager(sandbox.Options{Run: s.run, Providers: Providers, Host: hostOf(loaded, s.options.Binary)})
	key, err := manager.Key(ctx, loaded, sandbox.Ref{Tenant: caller.Tenant, Name: cmp.Or(target.Sandbox, caller.Sandbox, DefaultSandbox)}, sandbox.Choices{})
	return key, errors.Join(err, manager.Close())
}

// Open gives a door the sandbox itself, made and started as for any call, such as to project a harness
// into it. What the door then does there is its own to put through the gate.
func (s *Service) Open(ctx context.Context, caller Caller, target Target) (link Link, _ Notes, _ error) {
	notes, err := perform(ctx, s, caller, toolSandbox, target, func(c *call) (Notes, error) {
		c.setupNeed = sandbox.SetupForCommand
		if err := c.enter(ctx, unjudged("open")); err != nil {
			return Notes{}, err
		}
		link = c.backend.link(c.conn)
		return Notes{}, nil
	})
	return link, notes, err
}
