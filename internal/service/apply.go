package service

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/gate"
	"sandbox-mcp/internal/gitrepo"
	"sandbox-mcp/internal/merge"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/text"
	"sandbox-mcp/internal/tree"
	"sandbox-mcp/internal/workspace"
)

const toolApply = "apply"

// Apply merges the sandbox's changes into the project, all or nothing.
func (s *Service) Apply(ctx context.Context, caller Caller, request ApplyRequest) (ApplyResult, error) {
	return perform(ctx, s, caller, toolApply, request.Target, func(c *call) (ApplyResult, error) {
		if err := c.admitApply(ctx, request); err != nil {
			return ApplyResult{}, err
		}
		paths, err := c.layout.allInWorkspace(request.Paths)
		if err != nil {
			return ApplyResult{}, err
		}
		applied, err := c.box.Workspace.Apply(ctx, workspace.ApplyRequest{
			Paths: paths, DryRun: request.DryRun, Branch: request.Branch, Reviewed: request.Reviewed,
			Approve: func(ctx context.Context, plan *workspace.Plan) error { return c.approveApply(ctx, request, plan) },
		}, c.cause(cmp.Or(request.Branch, some(request.Paths), "to the project")))
		if err != nil {
			return ApplyResult{}, err
		}
		c.noteApplied(request, applied)
		return ApplyResult{Changes: c.allChanges(applied.Changed), DryRun: request.DryRun, Branch: request.Branch}, nil
	})
}

// admitApply settles what needs no plan. The rest passes the gate once the plan is known.
func (c *call) admitApply(ctx context.Context, request ApplyRequest) error {
	if err := c.needOwnProject(); err != nil {
		return err
	}
	switch verdict := c.applyVerdict(); {
	case request.DryRun:
		return c.enter(ctx, unjudged("dry run"))
	case verdict.Decision == policy.Deny:
		return c.pass(ctx, gate.Action{Subject: "the sandbox's changes", Verdict: verdict})
	}
	return c.prepare(ctx)
}

func (c *call) applyVerdict() policy.Verdict {
	if c.caller.User {
		return policy.Allowed(toolApply, typedByUser)
	}
	return c.loaded.Policy.Apply()
}

func (c *call) approveApply(ctx context.Context, request ApplyRequest, plan *workspace.Plan) error {
	action := gate.Action{Subject: planSubject(request.Branch, plan), Verdict: c.applyVerdict()}
	if len(plan.Steering) > 0 && !c.caller.User {
		action.Verdict = action.Verdict.MustAsk(some(plan.Steering), "runs or steers programs on your machine")
	}
	if action.Verdict.Decision == policy.Ask {
		detail, err := c.describeDifference(ctx, &plan.Difference)
		if err != nil {
			return err
		}
		if len(plan.Commits) > 0 {
			// A commit that stands for uncommitted changes has a new id each time, so only titles are shown.
			titles := make([]string, len(plan.Commits))
			for i, commit := range plan.Commits {
				titles[i] = commit.Subject
			}
			detail = "Commits: " + some(titles) + "\n" + detail
		}
		request.Target = Target{}
		action.Digest, action.Detail = digest(request, plan.Digest), detail
	}
	return c.pass(ctx, action)
}

// planSubject names the files that steer the host first, as some clients show little more than it.
func planSubject(branch string, plan *workspace.Plan) string {
	paths := slices.Clone(plan.Steering)
	for _, change := range plan.Changed {
		if len(plan.Steering) > namedPaths || !slices.Contains(plan.Steering, change.Path) {
			paths = append(paths, change.Path)
		}
	}
	subject := text.Count(len(plan.Changed), "file")
	if branch != "" {
		subject += " to the branch " + branch
	}
	return strings.TrimSuffix(subject+": "+some(paths[:min(len(paths), len(plan.Changed))]), ": ")
}

func (c *call) noteApplied(request ApplyRequest, applied workspace.Applied) {
	for _, note := range applied.Notes {
		c.note(note)
	}
	if len(applied.Steering) > 0 && (request.DryRun || c.caller.User) {
		c.note("These run or steer programs on the host: " + some(c.layout.allShown(applied.Steering)) + ".")
	}
	switch commits := text.Count(len(applied.Commits), "commit"); {
	case len(applied.Commits) == 0:
	case request.Branch != "":
		c.note(fmt.Sprintf("%s for the branch: %s.", commits, nameCommits(applied.Commits)))
	default:
		c.note(fmt.Sprintf("The project's .git is left alone, so the sandbox keeps %s: %s. To bring commits over, apply with branch.",
			commits, nameCommits(applied.Commits)))
	}
}

func nameCommits(commits []gitrepo.Commit) string {
	names := make([]string, len(commits))
	for i, commit := range commits {
		names[i] = commit.String()
	}
	return some(names)
}

// allChanges lists every change for a person, and the first ones for a model.
func (c *call) allChanges(changed []tree.Change) Changes {
	if c.caller.User {
		return c.layout.changes(changed, len(changed), math.MaxInt)
	}
	return c.layout.changes(changed, len(changed), MaxChanges)
}

// UndoApply puts back what the last apply to the project changed. Only a [Caller.User] may.
func (s *Service) UndoApply(ctx context.Context, caller Caller, target Target) (ApplyResult, error) {
	return perform(ctx, s, caller, toolApply, target, func(c *call) (ApplyResult, error) {
		if err := cmp.Or(c.needUser("undo an apply"), c.needOwnProject()); err != nil {
			return ApplyResult{}, err
		}
		if err := c.pass(ctx, gate.Action{Subject: "undo of the last apply", Verdict: c.applyVerdict()}); err != nil {
			return ApplyResult{}, err
		}
		c.layout = layoutOf(c.loaded)
		changed, err := c.backend.manager.Project(c.loaded).UndoApply(ctx, c.backend.store.Checkpoints(caller.Tenant), sandbox.Rules(c.loaded), false)
		return ApplyResult{Changes: c.allChanges(changed)}, err
	})
}

// Pull merges the project's changes into the sandbox, all or nothing.
func (s *Service) Pull(ctx context.Context, caller Caller, request PullRequest) (PullResult, error) {
	return perform(ctx, s, caller, "pull", request.Target, func(c *call) (PullResult, error) {
		resolution, err := resolutionOf(request.OnConflict)
		if err = cmp.Or(err, c.needOwnProject()); err != nil {
			return PullResult{}, err
		}
		if err := c.pass(ctx, unjudged(some(request.Paths))); err != nil {
			return PullResult{}, err
		}
		// An automatic pull would take the changes out of this one's result, and ignore its paths.
		if err := c.open(ctx); err != nil {
			return PullResult{}, err
		}
		paths, err := c.layout.allInWorkspace(request.Paths)
		if err != nil {
			return PullResult{}, err
		}
		pulled, err := c.box.Workspace.Pull(ctx, workspace.PullRequest{Paths: paths, OnConflict: resolution},
			c.cause(cmp.Or(some(request.Paths), "from the project")))
		for _, note := range pulled.Notes {
			c.note(note)
		}
		return PullResult{
			Changes: c.layout.changes(pulled.Changed, pulled.Count, MaxChanges), Checkpoint: pulled.Checkpoint,
			Conflicts: c.layout.allShown(pulled.Conflicts),
		}, err
	})
}

func resolutionOf(mode string) (merge.Resolution, error) {
	resolutions := []merge.Resolution{merge.Fail, merge.Markers, merge.KeepSource, merge.KeepTarget}
	i := slices.Index(ConflictModes(), cmp.Or(mode, ConflictModes()[0]))
	if i < 0 {
		return merge.Fail, errs.InvalidArgument.Errorf("on_conflict must be one of %s", strings.Join(ConflictModes(), ", "))
	}
	return resolutions[i], nil
}

// needOwnProject refuses where the folder that the sandbox came from is not the caller's to change or see.
func (c *call) needOwnProject() error {
	if c.caller.Remote || c.caller.Tenant != "" || c.loaded.Config.Workspace.Source.Path == "" {
		return errs.Unavailable.Errorf("this server has no folder of yours, so there is no project to reach; call diff for a patch that git apply takes")
	}
	return nil
}

// mayName checks the name of a state.
func (c *call) mayName(checkpoint string) error {
	if checkpoint == CheckpointProject {
		return c.needOwnProject()
	}
	return nil
}
