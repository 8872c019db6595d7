package cli

import (
	"context"
	"fmt"
	"strings"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// refuseToGuess fails if no sandbox was named and several agents have work, any of which may be meant.
func (a *app) refuseToGuess(ctx context.Context, svc *service.Service, caller service.Caller) error {
	if a.sandboxNamed {
		return nil
	}
	found, err := svc.DefaultWork(ctx, caller)
	if err != nil || len(found) < 2 {
		return err
	}
	var list strings.Builder
	for _, work := range found {
		fmt.Fprintf(&list, "\n  %s has %s", work.Sandbox, text.Line(work.Summary))
	}
	return errs.Conflict.Errorf("several sandboxes have work, so nothing was applied; choose one with --sandbox NAME:%s", list.String())
}

// workElsewhere returns a notice for each other sandbox that has work, if none was named. It is for a
// command that found nothing to show.
func (a *app) workElsewhere(ctx context.Context, svc *service.Service, caller service.Caller) (notices []string) {
	if a.sandboxNamed {
		return nil
	}
	found, err := svc.OtherWork(ctx, caller)
	if err != nil {
		return []string{fmt.Sprintf("The other sandboxes could not be looked at: %v.", err)}
	}
	for _, work := range found {
		notices = append(notices, fmt.Sprintf("The sandbox %[1]s has %[2]s; reach it with --sandbox %[1]s.", work.Sandbox, work.Summary))
	}
	return notices
}

// diff is the service's, and points to other sandboxes if this one has nothing.
func (a *app) diff(svc *service.Service, ctx context.Context, caller service.Caller, request service.DiffRequest) (service.DiffResult, error) { //nolint:revive // an operation's order
	result, err := svc.Diff(ctx, caller, request)
	if err == nil && result.ChangedCount == 0 {
		result.Notices = append(result.Notices, a.workElsewhere(ctx, svc, caller)...)
	}
	return result, err
}

// apply is the service's, but does not guess between sandboxes, and points to others if this one has nothing.
func (a *app) apply(svc *service.Service, ctx context.Context, caller service.Caller, request service.ApplyRequest) (service.ApplyResult, error) { //nolint:revive // an operation's order
	if err := a.refuseToGuess(ctx, svc, caller); err != nil {
		return service.ApplyResult{}, err
	}
	result, err := svc.Apply(ctx, caller, request)
	if err == nil && result.ChangedCount == 0 && len(result.Branches) == 0 {
		result.Notices = append(result.Notices, a.workElsewhere(ctx, svc, caller)...)
	}
	return result, err
}
