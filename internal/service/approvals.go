package service

import (
	"cmp"
	"context"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// Approvals lists what waits for a person in the caller's project, oldest first. In / or the home
// folder, which are no project, it lists that of all projects.
func (s *Service) Approvals(ctx context.Context, caller Caller) ([]gate.Approval, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return nil, err
	}
	return c.backend.gate.Pending(ctx, caller.Tenant, c.projectFilter())
}

// TenantApprovals lists what waits on a team's server, for its operator. Any other caller gets nothing.
func (s *Service) TenantApprovals(ctx context.Context, caller Caller) ([]gate.Approval, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil || !c.caller.isOperator() {
		return nil, err
	}
	return c.backend.gate.PendingOfTenants(ctx)
}

// WorktreeApprovals counts what waits for a person in the other git worktrees of the caller's project, by their folders.
func (s *Service) WorktreeApprovals(ctx context.Context, caller Caller) (map[string]int, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return nil, err
	}
	counts, repository := map[string]int{}, gitrepo.MainGitDir(c.loaded.Places.Project)
	if repository == "" || c.projectFilter() == "" {
		return counts, nil
	}
	waiting, err := c.backend.gate.Pending(ctx, caller.Tenant, "")
	known := c.loaded.Places.KnownProjects()
	for _, approval := range waiting {
		folder := cmp.Or(known.Get(approval.Project).Path, approval.Project)
		if approval.Project != c.scope.Project && gitrepo.MainGitDir(folder) == repository {
			counts[folder]++
		}
	}
	return counts, err
}

// Approve grants an approval. With always it also records a narrow rule for that approval's project in
// the user's own configuration. Only a [Caller.User] may.
func (s *Service) Approve(ctx context.Context, caller Caller, id string, always bool) (gate.Approval, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return gate.Approval{}, err
	}
	if err := c.needUser("approve"); err != nil {
		return gate.Approval{}, err
	}
	c.actForOwner(ctx, id)
	if always {
		if err := c.addRule(ctx, id); err != nil {
			return gate.Approval{}, err
		}
	}
	return c.backend.gate.Approve(ctx, c.caller.Tenant, id, caller.Client)
}

// addRule records the rule that allows what an approval asks for from now on.
func (c *call) addRule(ctx context.Context, id string) error {
	approval, err := c.backend.gate.Get(ctx, c.caller.Tenant, id)
	switch {
	case err != nil:
		return err
	case c.caller.Remote || c.caller.Tenant != "":
		return errs.Unavailable.Errorf("a rule would hold for everyone who uses this server; approve it once, or have its operator change the policy")
	case approval.Always.IsZero():
		return errs.InvalidArgument.Errorf("no rule can stand for approval %s, which is asked for each time; approve it without --always", id)
	}
	places := c.loaded.Places
	places.Project = cmp.Or(approval.Project, places.Project)
	_, err = config.AddGrants(places, approval.Always)
	return err
}

// Deny refuses an approval. Only a [Caller.User] may.
func (s *Service) Deny(ctx context.Context, caller Caller, id string) (gate.Approval, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return gate.Approval{}, err
	}
	if err := c.needUser("deny"); err != nil {
		return gate.Approval{}, err
	}
	c.actForOwner(ctx, id)
	return c.backend.gate.Deny(ctx, c.caller.Tenant, id, caller.Client)
}

// Offer returns the state with which a door puts an approval to a person through their client.
func (s *Service) Offer(ctx context.Context, caller Caller, approval gate.Approval) (string, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return "", err
	}
	return c.backend.gate.Offer(ctx, approval)
}

// Answer takes the reply to an [Service.Offer], and reports whether the call will now pass.
func (s *Service) Answer(ctx context.Context, caller Caller, approval gate.Approval, state string, reply gate.Reply) (bool, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return false, err
	}
	return c.backend.gate.Answer(ctx, approval, state, reply)
}

// Audit lists the tenant's audit entries, oldest first.
func (s *Service) Audit(ctx context.Context, caller Caller, request AuditRequest) ([]audit.Entry, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return nil, err
	}
	if request.Limit < 0 {
		return nil, errs.InvalidArgument.Errorf("limit must not be negative")
	}
	filter := audit.Filter{
		Tenant: caller.Tenant, Sandbox: request.Sandbox, Kind: audit.Kind(request.Kind), Decision: request.Decision,
		Since: request.Since, Limit: request.Limit,
	}
	if !request.AllProjects {
		filter.Project = c.projectFilter()
	}
	return c.backend.store.Audit().List(ctx, filter)
}

func (c *call) projectFilter() string {
	if c.loaded.CheckProject() != nil {
		return ""
	}
	return c.scope.Project
}

// actForOwner lets the operator name any tenant's approval by its id alone, as its remedy does.
func (c *call) actForOwner(ctx context.Context, approval string) {
	if c.caller.isOperator() {
		c.caller.Tenant = c.backend.gate.TenantOf(ctx, approval)
	}
}
