package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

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
	return perform(ctx, s, caller, operation[ListResult]{
		tool: "sandbox",
		query: func(c *call) (ListResult, error) {
			infos, notes, err := c.backend.manager.Reader.List(ctx, c.loaded, sandbox.Filter{Tenant: caller.Tenant, Pool: request.Pool, Labels: request.Labels})
			result := ListResult{Sandboxes: make([]Sandbox, len(infos)), Notes: Notes{notes}}
			for i, info := range infos {
				result.Sandboxes[i] = describeSandbox(info)
				if request.DiskUse && err == nil {
					result.Sandboxes[i].DiskBytes, err = c.diskUse(ctx, info)
				}
			}
			return result, err
		},
	})
}

// Create makes a sandbox from the source. With no name it makes one up.
func (s *Service) Create(ctx context.Context, caller Caller, request CreateRequest) (Sandbox, error) {
	return perform(ctx, s, caller, operation[Sandbox]{
		tool: "sandbox", target: Target{request.Name},
		judge: func(c *call) (gate.Action, error) {
			return unjudged("create " + request.Name), c.loaded.CheckProject()
		},
		run: func(c *allowedCall) (Sandbox, error) {
			if err := c.holdSandbox(ctx, request.Name); err != nil {
				return Sandbox{}, err
			}
			choices := sandbox.Choices{Pool: request.Pool, Image: request.Image, Lifecycle: request.Lifecycle, IdleTimeout: request.IdleTimeout, Labels: request.Labels}
			conn, err := c.openSandbox(ctx, func(ctx context.Context) (*sandbox.Conn, error) {
				return c.backend.manager.Create(ctx, c.loaded, sandbox.Ref{Tenant: caller.Tenant, Name: request.Name}, choices)
			})
			if err != nil {
				return Sandbox{}, err
			}
			return c.setUpNew(ctx, conn)
		},
	})
}

// Fork makes a sandbox from a checkpoint of another.
func (s *Service) Fork(ctx context.Context, caller Caller, request ForkRequest) (Sandbox, error) {
	return perform(ctx, s, caller, operation[Sandbox]{
		tool: "sandbox", target: request.Target, needs: needs{sandbox: true},
		judge: always(fmt.Sprintf("fork %s as %s", cmp.Or(request.Checkpoint, workspace.NameNow), request.Name)),
		run: func(c *allowedCall) (Sandbox, error) {
			if err := c.holdSandbox(ctx, request.Name); err != nil {
				return Sandbox{}, err
			}
			choices := sandbox.Choices{Pool: request.Pool, Lifecycle: request.Lifecycle}
			conn, err := c.openSandbox(ctx, func(ctx context.Context) (*sandbox.Conn, error) {
				return c.backend.manager.Fork(ctx, c.loaded, c.conn, request.Checkpoint, request.Name, choices)
			})
			if err != nil {
				return Sandbox{}, err
			}
			if err := c.backend.gate.Inherit(ctx, c.scope, conn.Name); err != nil {
				return Sandbox{}, fmt.Errorf("the sandbox %q was made, but lacks its parent's approvals: %w", conn.Name, err)
			}
			return c.setUpNew(ctx, conn)
		},
	})
}

// setUpNew moves the call to a sandbox that it has just made, and runs that one's set-up.
func (c *allowedCall) setUpNew(ctx context.Context, conn *sandbox.Conn) (Sandbox, error) {
	err := c.useConn(ctx, conn)
	if err == nil {
		err = c.setUp(ctx, sandbox.SetupRequired)
	}
	if err != nil {
		return Sandbox{}, fmt.Errorf("the sandbox %q was made, but %w", conn.Name, err)
	}
	return describeSandbox(conn.Info), nil
}

// Info describes a sandbox, and starts none that exists.
func (s *Service) Info(ctx context.Context, caller Caller, target Target) (Sandbox, error) {
	return perform(ctx, s, caller, operation[Sandbox]{
		tool: "sandbox", target: target,
		query: func(c *call) (Sandbox, error) {
			described, err := c.inspect(ctx)
			if errors.Is(err, errs.NotFound) && c.mayCreate() && (!caller.User || c.name == DefaultSandbox) {
				return take(ctx, c, startOperation(ctx, target))
			}
			return described, err
		},
	})
}

func (c *call) inspect(ctx context.Context) (Sandbox, error) {
	info, err := c.backend.manager.Reader.Inspect(ctx, c.loaded, c.ref())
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
	history, errHistory := c.backend.store.HistoryUse(ctx, info.Tenant, info.History)
	if info.OutOfReach { // A note says so, and each further question would wait as long.
		return history, errHistory
	}
	files, errFiles := c.backend.manager.Reader.DiskUse(ctx, c.loaded, info.Ref)
	return history + files, errors.Join(errHistory, errFiles)
}

// Start starts a sandbox that is stopped, and runs a set-up that has not succeeded.
func (s *Service) Start(ctx context.Context, caller Caller, target Target) (Sandbox, error) {
	return perform(ctx, s, caller, startOperation(ctx, target))
}

func startOperation(ctx context.Context, target Target) operation[Sandbox] {
	return operation[Sandbox]{
		tool: "sandbox", target: target, needs: needs{sandbox: true, setup: sandbox.SetupRequired},
		judge: always("start"),
		run:   func(c *allowedCall) (Sandbox, error) { return c.inspect(ctx) },
	}
}

// Stop ends a sandbox's processes and keeps its files.
func (s *Service) Stop(ctx context.Context, caller Caller, target Target) (Sandbox, error) {
	return perform(ctx, s, caller, operation[Sandbox]{
		tool: "sandbox", target: target,
		judge: always("stop"),
		run: func(c *allowedCall) (Sandbox, error) {
			info, err := c.backend.manager.Stop(ctx, c.loaded, c.ref())
			if err == nil {
				c.backend.previews.CloseSandbox(info.Key) // They would end a moment after the call.
			}
			return describeSandbox(info), err
		},
	})
}

// Destroy removes a sandbox and its history.
func (s *Service) Destroy(ctx context.Context, caller Caller, request DestroyRequest) (Sandbox, error) {
	return perform(ctx, s, caller, operation[Sandbox]{
		tool: "destroy", target: request.Target,
		judge: func(c *call) (gate.Action, error) {
			return c.judgeDestroy(ctx, request.Force)
		},
		run: func(c *allowedCall) (Sandbox, error) {
			info, err := c.backend.manager.Destroy(ctx, c.loaded, c.ref())
			info.Status = StatusDestroyed
			return describeSandbox(info), err
		},
	})
}

// judgeDestroy asks if unapplied work would be lost, or if that cannot be known.
func (c *call) judgeDestroy(ctx context.Context, force bool) (gate.Action, error) {
	action := unjudged(c.name + " and its history")
	if c.caller.User && force {
		return action, nil
	}
	work, err := c.backend.manager.Reader.Unapplied(ctx, c.loaded, c.ref())
	var loss string
	switch {
	case errors.Is(err, errs.NotFound) || ctx.Err() != nil:
		return action, cmp.Or(err, ctx.Err())
	case err != nil:
		loss = fmt.Sprintf("work that may not be applied (%v)", err)
	case !work.Any():
		return action, nil
	default:
		loss = describeWork(work)
	}
	if c.caller.User {
		return action, errs.Conflict.Errorf("the sandbox %q has %s; keep it with apply, or give it up with --force", c.name, loss)
	}
	history, _ := c.history(ctx)
	head, _ := history.Recent(ctx, 1) // without it the approval is still bound to the paths
	parts := []string{fmt.Sprint(work)}
	for _, newest := range head {
		parts = append(parts, newest.Root.String())
	}
	action.Verdict, action.Digest = policy.Verdict{}.MustAsk(action.Subject, "would lose "+loss), gate.Digest(parts...)
	action.Series = c.name
	return action, nil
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

// Work is what one sandbox has not applied.
type Work struct {
	Sandbox string
	Summary string // such as "unapplied work in 1 file (a.txt)"
}

// findWork lists those of the wanted sandboxes that have unapplied work, or may. With live it looks at their
// files as they are. Else it looks at their newest checkpoints, and starts none.
func (c *call) findWork(ctx context.Context, live bool, wanted func(name string) bool) ([]Work, error) {
	manager := c.backend.manager
	names, err := manager.Reader.Names(ctx, c.loaded, c.caller.Tenant)
	if err != nil {
		return nil, err
	}
	unapplied := manager.Reader.SavedWork
	if live {
		unapplied = manager.Reader.Unapplied
	}
	var found []Work
	for _, name := range names {
		if !wanted(name) {
			continue
		}
		switch work, err := unapplied(ctx, c.loaded, sandbox.Ref{Tenant: c.caller.Tenant, Name: name}); {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, errs.NotFound): // It was removed meanwhile, or is still being made.
		case err != nil:
			found = append(found, Work{name, c.recordMasker().Mask(fmt.Sprintf("work that may not be applied (%v)", err))})
		case work.Any():
			found = append(found, Work{name, c.recordMasker().Mask(describeWork(work))})
		}
	}
	return found, nil
}

// OtherWork lists the sandboxes with unapplied work, apart from the caller's. It starts none.
func (s *Service) OtherWork(ctx context.Context, caller Caller) ([]Work, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return nil, err
	}
	return c.findWork(ctx, false, func(name string) bool { return name != caller.Sandbox })
}

// DefaultWork lists those of default, default-2 and so on that have unapplied work, if there are several
// such sandboxes. A person who names none may mean any of them.
func (s *Service) DefaultWork(ctx context.Context, caller Caller) ([]Work, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return nil, err
	}
	names, err := c.backend.manager.Reader.Names(ctx, c.loaded, caller.Tenant)
	if err != nil || len(slices.DeleteFunc(names, func(name string) bool { return !isDefaultName(name) })) < 2 {
		return nil, err
	}
	return c.findWork(ctx, true, isDefaultName)
}

func describeWork(work workspace.Work) string {
	if worktrees := work.Worktrees; len(worktrees) > 0 {
		described := fmt.Sprintf("uncommitted work in %s outside the workspace (%s), which apply sees only once it is committed", text.Count(len(worktrees), "git worktree"), some(worktrees))
		work.Worktrees = nil
		if work.Any() {
			described = describeWork(work) + ", and " + described
		}
		return described
	}
	commits := "a stash or other work in git"
	if work.Commits > 0 {
		commits = text.Count(work.Commits, "commit")
	}
	if len(work.Changed) == 0 {
		return commits + " that the project lacks"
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
