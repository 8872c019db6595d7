package service

import (
	"context"
	"errors"
	"slices"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/support/errs"
)

// StatusNotCreated is the state of a sandbox whose first call is waiting for approval.
const StatusNotCreated = "not created"

// A StatusResult says what waits for a person in each sandbox.
type StatusResult struct {
	Sandboxes []SandboxStatus `json:"sandboxes"`
	Notes
}

// A SandboxStatus says how one sandbox stands beside the project.
type SandboxStatus struct {
	Name   string `json:"name"`
	Status string `json:"status" mask:"-"`
	Branch string `json:"branch,omitempty"` // HEAD if it is on none

	// These are its unapplied work.
	Changed      []Change `json:"changed,omitempty"` // the first ones
	ChangedCount int      `json:"changed_count"`
	CommitCount  int      `json:"commit_count"`
	OtherGit     bool     `json:"other_git,omitempty"` // it has work in git and no commit is counted, as with a stash
	Worktrees    []string `json:"worktrees,omitempty"` // outside the workspace, with uncommitted work
	// UncheckedWorktrees are those outside the workspace of a stopped sandbox. They may have uncommitted work.
	UncheckedWorktrees []string `json:"unchecked_worktrees,omitempty"`

	ProjectMoved bool              `json:"project_moved"`
	Follows      bool              `json:"follows,omitempty"` // it will pull by itself, before its next call
	Processes    int               `json:"processes"`
	Approvals    []WaitingApproval `json:"approvals"`
	Error        string            `json:"error,omitempty"` // why its work is not known
}

// A WaitingApproval is the headline of an approval.
type WaitingApproval struct {
	ID      string `json:"id" mask:"-"`
	Tool    string `json:"tool" mask:"-"`
	Subject string `json:"subject"`
}

// Status describes the project's sandboxes, or the one that is named. It starts none, and changes no file.
func (s *Service) Status(ctx context.Context, caller Caller, target Target) (StatusResult, error) {
	return perform(ctx, s, caller, operation[StatusResult]{
		tool: "sandbox", target: target,
		query: func(c *call) (StatusResult, error) {
			result := StatusResult{Sandboxes: []SandboxStatus{}}
			if err := c.loaded.CheckProject(); err != nil {
				return result, err
			}
			infos, notes, errList := c.backend.manager.Reader.List(ctx, c.loaded, sandbox.Filter{Tenant: caller.Tenant})
			waiting, err := c.backend.gate.Pending(ctx, caller.Tenant, c.scope.Project)
			if err = errors.Join(errList, err); err != nil {
				return result, err
			}
			c.note(notes...)
			wanted := func(name string) bool { return target.Sandbox == "" || target.Sandbox == name }
			for _, info := range infos {
				if wanted(info.Name) {
					result.Sandboxes = append(result.Sandboxes, c.statusOf(ctx, info))
				}
			}
			for _, approval := range waiting {
				if wanted(approval.Sandbox) {
					status := c.statusIn(ctx, &result, approval.Sandbox)
					status.Approvals = append(status.Approvals, WaitingApproval{approval.ID, approval.Tool, approval.Subject})
				}
			}
			if target.Sandbox != "" && c.statusIn(ctx, &result, target.Sandbox).isUnknown() {
				return result, errs.NotFound.Errorf("there is no sandbox %q; leave out the name to see those that there are", target.Sandbox)
			}
			return result, ctx.Err()
		},
	})
}

func (s *SandboxStatus) isUnknown() bool {
	return s.Status == StatusNotCreated && len(s.Approvals) == 0
}

func (c *call) statusOf(ctx context.Context, info sandbox.Info) SandboxStatus {
	status := SandboxStatus{Name: info.Name, Status: info.Status, Processes: info.Processes, Approvals: []WaitingApproval{}}
	found, err := c.backend.manager.Reader.Status(ctx, c.loaded, info)
	if err != nil {
		status.Error = err.Error()
		return status
	}
	if info.Status != sandbox.Running && c.loaded.Config.Lifecycle.Snapshot != config.SnapshotEachChange {
		c.note("A stopped sandbox is shown as of its newest checkpoint, and under this lifecycle.snapshot it may have later changes. diff shows them.")
	}
	status.Branch, status.ProjectMoved, status.Worktrees = found.Branch, found.ProjectMoved, found.Worktrees
	status.Changed, status.ChangedCount = layoutOf(c.loaded).changes(found.Changed, 0, MaxChanges).Changed, len(found.Changed)
	status.UncheckedWorktrees, status.Follows = found.UncheckedWorktrees, found.Follows
	status.CommitCount, status.OtherGit = found.Commits, found.Git && found.Commits == 0
	return status
}

// statusIn finds a sandbox in a result. It adds one that is not listed: that was evicted with no work, or never made.
func (c *call) statusIn(ctx context.Context, result *StatusResult, name string) *SandboxStatus {
	if i := slices.IndexFunc(result.Sandboxes, func(s SandboxStatus) bool { return s.Name == name }); i >= 0 {
		return &result.Sandboxes[i]
	}
	status := SandboxStatus{Name: name, Status: StatusNotCreated, Approvals: []WaitingApproval{}}
	if info, err := c.backend.manager.Reader.Inspect(ctx, c.loaded, sandbox.Ref{Tenant: c.caller.Tenant, Name: name}); err == nil {
		status = c.statusOf(ctx, info)
	}
	result.Sandboxes = append(result.Sandboxes, status)
	return &result.Sandboxes[len(result.Sandboxes)-1]
}
