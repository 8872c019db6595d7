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

func (a *api) caller() service.Caller {
	return service.Caller{Tenant: a.options.Tenant, Client: clientName, User: true, Sandbox: noDefault}
}

type overview struct {
	service.ListResult
	Project string `json:"project"`
	First   string `json:"first"`
}

func (a *api) sandboxes(ctx context.Context, _ request) (overview, error) {
	caller := a.caller()
	caller.Sandbox = service.DefaultSandbox // A list makes none, and needs a valid name.
	listed, err := a.list.get(func() (service.ListResult, error) { return a.reader.List(ctx, caller, service.ListRequest{}) })
	return overview{listed, a.project, a.first(ctx)}, err
}

// first returns the sandbox that the page shows first: the one that was named, or else one that had unapplied work
// when the page was first loaded.
func (a *api) first(ctx context.Context) string {
	a.chooseFirst.Do(func() {
		if a.opensOn = a.options.Sandbox; a.opensOn != "" {
			return
		}
		a.opensOn = service.DefaultSandbox
		found, _ := a.reader.OtherWork(ctx, a.caller()) // The list reports a store that cannot be read.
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
	waiting, err := a.reader.Approvals(ctx, a.caller())
	shown := make([]approval, len(waiting))
	for i, one := range waiting {
		shown[i] = approval{one, one.Always.Entries()}
	}
	return shown, err
}

func (a *api) timeline(ctx context.Context, r request) (service.TimelineResult, error) {
	return a.reader.Timeline(ctx, a.caller(), service.TimelineRequest{Target: r.Target, Limit: r.Limit, Known: r.Known})
}

func (a *api) review(ctx context.Context, r request) (service.ReviewResult, error) {
	return a.reader.Review(ctx, a.caller(), service.ReviewRequest{Target: r.Target, Checkpoint: r.Checkpoint})
}

func (a *api) approve(ctx context.Context, svc *service.Service, r request) (gate.Approval, error) {
	return svc.Approve(ctx, a.caller(), r.Approval, r.Always)
}

func (a *api) deny(ctx context.Context, svc *service.Service, r request) (gate.Approval, error) {
	return svc.Deny(ctx, a.caller(), r.Approval)
}

func (a *api) capture(ctx context.Context, svc *service.Service, r request) (service.SnapshotResult, error) {
	return svc.Capture(ctx, a.caller(), r.Target)
}

func (a *api) restore(ctx context.Context, svc *service.Service, r request) (service.RestoreResult, error) {
	return svc.Restore(ctx, a.caller(), service.RestoreRequest{Target: r.Target, Checkpoint: r.Checkpoint})
}

func (a *api) apply(ctx context.Context, svc *service.Service, r request) (service.ApplyResult, error) {
	if r.Plan == "" {
		return service.ApplyResult{}, errs.InvalidArgument.Errorf("an apply must name the plan that was shown")
	}
	return svc.Apply(ctx, a.caller(), service.ApplyRequest{Target: r.Target, Reviewed: r.Plan})
}
