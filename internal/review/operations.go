package review

import (
	"context"
	"slices"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
)

const (
	// clientName stands for the page in the audit log.
	clientName = "ui"
	// noDefault is a name that no sandbox can have, so that none is made on first use.
	noDefault = "(none)"
)

func (a *api) person() service.Caller {
	return service.Caller{Tenant: a.options.Tenant, Client: clientName, User: true, Sandbox: noDefault}
}

type overview struct {
	service.ListResult
	Project string `json:"project"`
	First   string `json:"first"`
}

func (a *api) sandboxes(ctx context.Context, _ request) (overview, error) {
	caller := a.person()
	caller.Sandbox = service.DefaultSandbox // A list makes none, and needs a valid name.
	listed, err := a.listing.get(func() (service.ListResult, error) { return a.viewer.List(ctx, caller, service.ListRequest{}) })
	return overview{listed, a.project, a.first(ctx)}, err
}

// first returns the sandbox that the page opens on: the one that was named, or else the first that had
// unapplied work when the page was first asked for.
func (a *api) first(ctx context.Context) string {
	a.chooseFirst.Do(func() {
		if a.opensOn = a.options.Sandbox; a.opensOn != "" {
			return
		}
		a.opensOn = service.DefaultSandbox
		found, _ := a.viewer.OtherWork(ctx, a.person()) // The list reports a store that cannot be read.
		if len(found) > 0 && !slices.ContainsFunc(found, func(w service.Work) bool { return w.Sandbox == service.DefaultSandbox }) {
			a.opensOn = found[0].Sandbox
		}
	})
	return a.opensOn
}

type approval struct {
	gate.Approval
	Rules []string `json:"rules,omitempty"` // that "always" would add
}

func (a *api) approvals(ctx context.Context, _ request) ([]approval, error) {
	waiting, err := a.viewer.Approvals(ctx, a.person())
	shown := make([]approval, len(waiting))
	for i, one := range waiting {
		shown[i] = approval{one, one.Always.Entries()}
	}
	return shown, err
}

func (a *api) timeline(ctx context.Context, r request) (service.TimelineResult, error) {
	return a.viewer.Timeline(ctx, a.person(), service.TimelineRequest{Target: r.Target, Limit: r.Limit, Known: r.Known})
}

func (a *api) review(ctx context.Context, r request) (service.ReviewResult, error) {
	return a.viewer.Review(ctx, a.person(), service.ReviewRequest{Target: r.Target, Checkpoint: r.Checkpoint})
}

func (a *api) approve(ctx context.Context, svc *service.Service, r request) (gate.Approval, error) {
	return svc.Approve(ctx, a.person(), r.Approval, r.Always)
}

func (a *api) deny(ctx context.Context, svc *service.Service, r request) (gate.Approval, error) {
	return svc.Deny(ctx, a.person(), r.Approval)
}

func (a *api) capture(ctx context.Context, svc *service.Service, r request) (service.SnapshotResult, error) {
	return svc.Capture(ctx, a.person(), r.Target)
}

func (a *api) restore(ctx context.Context, svc *service.Service, r request) (service.RestoreResult, error) {
	return svc.Restore(ctx, a.person(), service.RestoreRequest{Target: r.Target, Checkpoint: r.Checkpoint})
}

func (a *api) apply(ctx context.Context, svc *service.Service, r request) (service.ApplyResult, error) {
	if r.Plan == "" {
		return service.ApplyResult{}, errs.InvalidArgument.Errorf("an apply must name the plan that was shown")
	}
	return svc.Apply(ctx, a.person(), service.ApplyRequest{Target: r.Target, Reviewed: r.Plan})
}
