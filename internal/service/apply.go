package service

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

// Apply merges the sandbox's changes into the project, all or nothing.
func (s *Service) Apply(ctx context.Context, caller Caller, request ApplyRequest) (ApplyResult, error) {
	op := operation[ApplyResult]{
		tool: "apply", target: request.Target,
		needs: needs{sandbox: true, existing: true, setup: sandbox.SetupUnneeded, storesState: true},
		judge: func(c *call) (gate.Action, error) {
			if request.DryRun {
				return unjudged("dry run"), c.needOwnProject()
			}
			return gate.Action{Subject: "the sandbox's changes", Verdict: c.applyVerdict()}, c.needOwnProject()
		},
		plan: func(c *call) (workspace.ApplyRequest, string, error) {
			paths, err := c.layout.allInWorkspace(request.Paths)
			return workspace.ApplyRequest{
				Paths: paths, DryRun: request.DryRun, Branch: request.Branch, Reviewed: request.Reviewed, Chosen: keysOf(request.Chosen),
				NoCommits: request.Commits != nil && !*request.Commits, Audience: c.audience(),
			}, cmp.Or(request.Branch, some(request.Paths), someChosen(request.Chosen), "to the project"), err
		},
		run: func(c *allowedCall) (ApplyResult, error) {
			applied := c.applied
			c.noteApplied(request, &applied.Plan)
			changed := applied.Changed
			if request.Branch != "" && len(applied.Branches) > 0 {
				changed = applied.Branches[0].Changed
			}
			return ApplyResult{
				Changes: c.allChanges(changed), DryRun: request.DryRun, Branch: request.Branch,
				Branches: c.branchesMoved(&applied.Plan, request.Branch == ""), Checkpoint: applied.Checkpoint,
			}, nil
		},
	}
	if !request.DryRun {
		op.judgePlan = func(c *call, plan *workspace.Plan) (gate.Action, error) { return c.judgeApply(ctx, request, plan) }
	}
	return perform(ctx, s, caller, op)
}

// audience says how the workspace's messages name a way out.
func (c *call) audience() workspace.Audience {
	if !c.caller.User {
		return workspace.Audience{}
	}
	return c.person()
}

// person is the audience of an approval's question, whoever made the call.
func (c *call) person() workspace.Audience {
	if c.name == DefaultSandbox {
		return workspace.Audience{Command: "sandbox-mcp"}
	}
	return workspace.Audience{Command: "sandbox-mcp --sandbox " + c.name}
}

func (c *call) applyVerdict() policy.Verdict {
	if c.caller.User {
		return askedByUser("apply").Verdict
	}
	return c.loaded.Policy.Apply()
}

func (c *call) judgeApply(ctx context.Context, request ApplyRequest, plan *workspace.Plan) (gate.Action, error) {
	action := gate.Action{Subject: planSubject(plan), Verdict: c.applyVerdict()}
	if len(plan.Steering) > 0 && !c.caller.User {
		action.Verdict = action.Verdict.MustAsk(some(plan.Steering), "runs or steers programs on your machine")
	}
	if action.Verdict.Decision == policy.Ask {
		detail, err := c.describePlan(ctx, plan)
		if err != nil {
			return action, err
		}
		request.Target = Target{}
		action.Digest, action.Series, action.Plan, action.Detail = digest(request, plan.Digest), digest(request), plan.Digest, detail
	}
	return action, nil
}

func (c *call) noteApplied(request ApplyRequest, plan *workspace.Plan) {
	c.noteAll(slices.Concat(plan.Surprises, plan.Notes), plan.Lasting)
	if len(plan.Steering) > 0 && (request.DryRun || c.caller.User) {
		c.note("These run or steer programs on the host: " + some(c.layout.allShown(plan.Steering)) + ".")
	}
	if request.DryRun && len(plan.Folders) > 0 {
		c.note("These folders change too: " + some(plan.Folders) + ".")
	}
	// A person reads the list of changes before they approve, or with a dry run.
	if marked := slices.Sorted(maps.Keys(plan.Marks)); request.DryRun && len(marked) > 0 {
		c.note("Untracked or ignored in the project: " + some(c.layout.allShown(marked)) + ".")
	}
}

// allChanges lists every change for a person, and the first ones for a model.
func (c *call) allChanges(changed []tree.Change) Changes {
	if c.caller.User {
		return c.layout.changes(changed, len(changed), math.MaxInt)
	}
	return c.layout.changes(changed, len(changed), MaxChanges)
}

// UndoApply puts back what the last apply that still stands changed. Only a [Caller.User] may.
func (s *Service) UndoApply(ctx context.Context, caller Caller, request UndoRequest) (ApplyResult, error) {
	return perform(ctx, s, caller, operation[ApplyResult]{
		tool: "apply", target: request.Target,
		judge: func(c *call) (gate.Action, error) {
			return gate.Action{Subject: "undo of the last apply", Verdict: c.applyVerdict()}, cmp.Or(c.needUser("undo an apply"), c.needOwnProject())
		},
		run: func(c *allowedCall) (ApplyResult, error) {
			c.layout = layoutOf(c.loaded)
			named := workspace.UndoRequest{Sandbox: c.name, Checkpoint: request.Checkpoint}
			if c.name == DefaultSandbox {
				named.Sandbox = "" // It is what a command without --sandbox means too.
			}
			undone, err := c.backend.manager.Projects.Of(c.loaded).UndoApply(ctx, c.backend.store.Checkpoints(caller.Tenant), sandbox.Rules(c.loaded), named)
			result := ApplyResult{Changes: c.allChanges(undone.Changed)}
			if undone.Patch != "" {
				c.note("The sandbox " + undone.Sandbox + " that made that apply was destroyed, so its changes are kept as a patch: " + undone.Patch)
			} else if err == nil && undone.Sandbox != c.name {
				c.note("That apply was made by the sandbox " + undone.Sandbox + ", which has the work as unapplied again.")
			}
			for _, m := range undone.Moves {
				summary := fmt.Sprintf("the branch %s is back at %.10s, from %.10s", m.Branch(), m.New, m.Old)
				if m.New == "" {
					summary = fmt.Sprintf("the branch %s is gone again; it was at %.10s", m.Branch(), m.Old)
				}
				result.Branches = append(result.Branches, BranchMoved{Name: m.Branch(), Repository: m.Dir, Summary: summary})
			}
			return result, err
		},
	})
}

// Pull merges the project's changes into the sandbox, all or nothing.
func (s *Service) Pull(ctx context.Context, caller Caller, request PullRequest) (PullResult, error) {
	resolution, errMode := resolutionOf(request.OnConflict)
	subject := some(request.Paths)
	if len(request.Chosen) > 0 {
		subject = fmt.Sprintf("%s (on conflict: %s)", someChosen(request.Chosen), request.OnConflict)
	}
	return perform(ctx, s, caller, operation[PullResult]{
		tool: "pull", target: request.Target, needs: needs{existing: true, storesState: true},
		judge: func(c *call) (gate.Action, error) {
			return unjudged(subject), cmp.Or(errMode, c.needOwnProject())
		},
		run: func(c *allowedCall) (PullResult, error) {
			// The sandbox is not prepared: its automatic pull would take the changes out of this one's result,
			// and ignore its paths.
			if err := c.connect(ctx); err != nil {
				return PullResult{}, err
			}
			c.awaitLateRecordings(ctx)
			paths, err := c.layout.allInWorkspace(request.Paths)
			if err != nil {
				return PullResult{}, err
			}
			pulled, err := c.conn.Workspace.Pull(ctx, workspace.PullRequest{
				Paths: paths, OnConflict: resolution, Audience: c.audience(), Chosen: keysOf(request.Chosen), Everything: request.Everything,
			}, c.cause(cmp.Or(subject, "from the project")))
			c.noteAll(pulled.Notes, pulled.Lasting)
			return PullResult{
				Changes: c.layout.outcome(pulled.Outcome), Checkpoint: pulled.Checkpoint,
				Conflicts: c.layout.allShown(pulled.Conflicts),
			}, err
		},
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
	if c.caller.Tenant != "" && c.loaded.Config.Workspace.Source.Git != "" {
		return errs.Unavailable.Errorf("this server has no folder of yours, so there is no project to reach; in the sandbox, `git pull` gets the source's " +
			"new commits, and `git push origin HEAD:NEW-BRANCH` hands yours over. Or call diff for a patch that git apply takes")
	}
	if c.caller.Remote || c.caller.Tenant != "" || c.loaded.Config.Workspace.Source.Path == "" {
		return errs.Unavailable.Errorf("this server has no folder of yours, so there is no project to reach; call diff for a patch that git apply takes")
	}
	return nil
}

// mayName refuses the name "project" where the caller has none.
func (c *call) mayName(checkpoint string) error {
	if checkpoint == CheckpointProject {
		return c.needOwnProject()
	}
	return nil
}

// A person who is asked about an apply sees this many files and commits of each part, and this much of the patch.
const (
	describedFiles   = 200
	describedCommits = 20
	describedPatch   = 32 << 10
)

// planSubject is the first line of the prompt for an apply. Some clients show little more, so it starts with
// what is surprising, and names the files that steer the host before the others.
func planSubject(plan *workspace.Plan) string {
	changes := slices.Clone(plan.Changed)
	var parts []string
	for _, branch := range plan.Branches {
		changes, parts = append(changes, branch.Changed...), append(parts, branchSummary(branch))
	}
	all, renames := slices.Clone(plan.Steering), map[string]string{} // A rename is one file, under either name.
	for _, change := range changes {
		all = append(all, change.Path)
		if change.From != "" {
			both := change.Path + " (was " + change.From + ")"
			renames[change.Path], renames[change.From] = both, both
		}
	}
	paths, seen := []string{}, map[string]bool{}
	for _, path := range all {
		if path = cmp.Or(renames[path], path); !seen[path] {
			paths, seen[path] = append(paths, path), true
		}
	}
	parts = append(parts, strings.TrimSuffix(text.Count(len(paths), "file")+": "+some(paths), ": "))
	if len(plan.Surprises) == 0 {
		return strings.Join(parts, ", and ")
	}
	return strings.Join(plan.Surprises, " ") + " In all: " + strings.Join(parts, ", and ")
}

func branchSummary(branch workspace.Branch) string {
	summary := text.Count(len(branch.Commits), "commit") + " on " + branch.Title()
	switch {
	case len(branch.Commits) == 0:
		summary = "a reset of " + branch.Title()
	case branch.Replayed:
		summary += ", replayed on the project's newer commits"
	}
	if !branch.CheckedOut {
		summary += ", which is not checked out"
	}
	return summary
}

// branchesMoved with files also lists those that a branch changes and the working tree does not show.
func (c *call) branchesMoved(plan *workspace.Plan, files bool) (moved []BranchMoved) {
	for _, b := range plan.Branches {
		moved = append(moved, BranchMoved{
			Name: b.Name, Repository: b.Repository, Summary: branchSummary(b), Rewritten: len(b.Lost) > 0,
			Commits: slices.Clone(b.Commits[:min(len(b.Commits), describedCommits)]), CommitCount: len(b.Commits),
		})
		if files && !b.InFiles {
			moved[len(moved)-1].Changes = c.allChanges(b.Changed)
		}
	}
	return moved
}

// describePlan shows a person each commit, each file with its count of lines, and then the patch.
func (c *call) describePlan(ctx context.Context, plan *workspace.Plan) (string, error) {
	var b strings.Builder
	for _, line := range slices.Concat(plan.Surprises, plan.Notes) {
		b.WriteString(text.Visible(c.person().Reword(line)) + "\n")
	}
	var patches []*workspace.Difference
	for i, branch := range plan.Branches {
		fmt.Fprintf(&b, "%s:\n", text.Line(branchSummary(branch)))
		// A commit that stands for uncommitted changes has a new id each time, so only titles are shown.
		for _, commit := range branch.Commits[:min(len(branch.Commits), describedCommits)] {
			fmt.Fprintf(&b, "commit   %s\n", text.Line(commit.Subject))
		}
		if more := len(branch.Commits) - describedCommits; more > 0 {
			fmt.Fprintf(&b, "and %s\n", text.Count(more, "older commit"))
		}
		if err := describeFiles(ctx, &b, &plan.Branches[i].Difference, plan.Marks); err != nil {
			return "", err
		}
		if !branch.InFiles {
			patches = append(patches, &plan.Branches[i].Difference)
		}
	}
	if len(plan.Branches) > 0 && len(plan.Changed) > 0 {
		b.WriteString("In the working tree:\n")
	}
	if err := describeFiles(ctx, &b, &plan.Difference, plan.Marks); err != nil {
		return "", err
	}

	if len(plan.Folders) > 0 {
		fmt.Fprintf(&b, "folders  %s\n", text.Some(plan.Folders, describedFiles))
	}

	room := describedPatch
	for _, d := range append([]*workspace.Difference{&plan.Difference}, patches...) {
		if len(d.Changed) == 0 {
			continue
		}
		page, more, err := newPagedPatch(patchPlace{style: merge.Readable}, c.recordMasker()).nextPage(ctx, d, room)
		if err != nil {
			return "", err
		}
		b.WriteString("\n" + escapeInvalid(page))
		room -= len(page)
		if more {
			fmt.Fprintf(&b, "The patch goes on: see `sandbox-mcp diff --sandbox %s`.", c.name)
			break
		}
	}
	return b.String(), nil
}

func describeFiles(ctx context.Context, b *strings.Builder, d *workspace.Difference, marks map[string]string) error {
	for i, change := range d.Changed[:min(len(d.Changed), describedFiles)] {
		stat, err := d.Stat(ctx, i)
		if err != nil {
			return err
		}
		about := fmt.Sprintf("+%d -%d", stat.Added, stat.Deleted)
		if stat.Binary {
			about = "binary"
		}
		if to := d.RenamedTo(i); to != "" {
			about = "renamed to " + text.Line(to)
		} else if change.From != "" {
			about = "from " + text.Line(change.From) + ", " + about
		}
		if mark := marks[change.Path]; mark != "" {
			about += ", " + mark + " in the project"
		}
		fmt.Fprintf(b, "%-8s %s (%s)\n", change.Operation, text.Line(change.Path), about)
	}
	if more := len(d.Changed) - describedFiles; more > 0 {
		fmt.Fprintf(b, "and %d more\n", more)
	}
	return nil
}
