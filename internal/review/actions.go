package review

import (
	"context"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
)

// These actions take less than the service does, so that none can be made without naming what was on the screen.

type approvalRequest struct {
	Approval string `json:"approval"`
	Always   bool   `json:"always"`
}

func approve(ctx context.Context, svc *service.Service, caller service.Caller, r approvalRequest) (gate.Approval, error) {
	return svc.Approve(ctx, caller, r.Approval, r.Always)
}

func deny(ctx context.Context, svc *service.Service, caller service.Caller, r approvalRequest) (gate.Approval, error) {
	return svc.Deny(ctx, caller, r.Approval)
}

// An applyRequest has either the plan of a whole review, or some of its files.
type applyRequest struct {
	service.Target
	Plan   string               `json:"plan"`
	Chosen []service.ChosenFile `json:"chosen"`
}

type applyResult struct {
	service.ApplyResult
	Checkpoint string `json:"checkpoint"` // for an undo
}

func apply(ctx context.Context, svc *service.Service, caller service.Caller, r applyRequest) (applyResult, error) {
	if (r.Plan == "") == (len(r.Chosen) == 0) {
		return applyResult{}, errs.InvalidArgument.Errorf("an apply must name either the plan or the files that were shown")
	}
	result, err := svc.Apply(ctx, caller, service.ApplyRequest{Target: r.Target, Reviewed: r.Plan, Chosen: r.Chosen})
	return applyResult{result, result.Checkpoint}, err
}

func undoApply(ctx context.Context, svc *service.Service, caller service.Caller, r service.UndoRequest) (service.ApplyResult, error) {
	if r.Checkpoint == "" {
		return service.ApplyResult{}, errs.InvalidArgument.Errorf("an undo must name the checkpoint of its apply")
	}
	return svc.UndoApply(ctx, caller, r)
}

// A pullRequest with nothing but a sandbox fails on any conflict. See [service.PullRequest] for the rest.
type pullRequest struct {
	service.Target
	OnConflict string               `json:"on_conflict"`
	Chosen     []service.ChosenFile `json:"chosen"`
	Everything bool                 `json:"everything"`
}

func pull(ctx context.Context, svc *service.Service, caller service.Caller, r pullRequest) (service.PullResult, error) {
	if r.OnConflict != "" && len(r.Chosen) == 0 {
		return service.PullResult{}, errs.InvalidArgument.Errorf("a pull that settles conflicts must name those that were shown")
	}
	return svc.Pull(ctx, caller, service.PullRequest{Target: r.Target, OnConflict: r.OnConflict, Chosen: r.Chosen, Everything: r.Everything})
}
