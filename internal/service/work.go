package service

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

// Work is what one sandbox has not applied.
type Work struct {
	Sandbox string
	Summary string // such as "unapplied work in 1 file (a.txt)"
}

// findWork lists those of the wanted sandboxes that have unapplied work, or may. With live it looks at their
// files as they are. Else it looks at their newest checkpoints, and starts none.
func (c *call) findWork(ctx context.Context, live bool, wanted func(name string) bool) ([]Work, error) {
	manager := c.backend.manager
	names, err := manager.Names(ctx, c.loaded, c.caller.Tenant)
	if err != nil {
		return nil, err
	}
	unapplied := manager.SavedWork
	if live {
		unapplied = manager.Unapplied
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
	names, err := c.backend.manager.Names(ctx, c.loaded, caller.Tenant)
	if err != nil || len(slices.DeleteFunc(names, func(name string) bool { return !isDefaultName(name) })) < 2 {
		return nil, err
	}
	return c.findWork(ctx, true, isDefaultName)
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
