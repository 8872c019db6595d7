package workspace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/gitrepo"
	"sandbox-mcp/internal/text"
	"sandbox-mcp/internal/tree"
	"sandbox-mcp/internal/wire"
)

// gitTimeout bounds one run of git in the sandbox, whose configuration may make it do anything.
const gitTimeout = 5 * time.Minute

// git reaches the sandbox's own git.
func (w *Workspace) git() gitrepo.Guest {
	return gitrepo.Guest{
		Run: func(ctx context.Context, script string) (string, error) {
			ctx, cancel := context.WithTimeout(ctx, gitTimeout)
			defer cancel()
			result, err := wire.Exec.Call(ctx, w.session, wire.ExecRequest{Command: script, Excerpt: wire.MaxExcerpt})
			if err == nil && (result.ExitCode != 0 || result.Truncated) {
				err = errs.Unavailable.Errorf("git in the sandbox ended with exit code %d: %s", result.ExitCode, text.Tail(strings.TrimSpace(result.Stderr), 2000))
			}
			return result.Stdout, err
		},
		Open: func(ctx context.Context, path string) (io.ReadCloser, error) {
			content, _, err := wire.Open(ctx, w.session, wire.OpenRequest{Path: wire.Path{Name: path}})
			return content, err
		},
	}
}

// commitsLeft names the sandbox's commits that the project lacks. It is only advice, so it never fails.
func (t *turn) commitsLeft(ctx context.Context) []gitrepo.Commit {
	if own, err := gitrepo.HasOwnWork(ctx, t.batch, t.head.Base, t.present); err != nil || !own {
		return nil
	}
	commits, _ := gitrepo.Unapplied(ctx, t.project.path, t.git())
	return commits
}

func (t *turn) applyBranch(ctx context.Context, request ApplyRequest) (Applied, error) {
	if err := checkPaths(ctx, t.batch, request.Paths, t.present, t.head.Base); err != nil {
		return Applied{}, err
	}
	plan := &Plan{Difference: Difference{objects: t.batch}}
	branch, err := t.branchRequest(ctx, request, plan)
	if err != nil {
		return Applied{}, err
	}
	if request.Approve != nil && !request.DryRun {
		branch.Confirm = func(result gitrepo.BranchResult) error {
			// The last commit's id varies with the date, so the subjects stand for the commits.
			subject := request.Branch + "\n" + result.Tree
			for _, commit := range result.Commits {
				subject += "\n" + commit.Subject
			}
			plan.Commits, plan.Digest = result.Commits, tree.Sum([]byte(subject)).String()
			return request.Approve(ctx, plan)
		}
	}
	result, err := gitrepo.ApplyBranch(ctx, branch)
	ignored := t.ignored(ctx, t.head.Base)
	result.Foreign = slices.DeleteFunc(result.Foreign, func(path string) bool { return ignored.Ignored(path, false) })
	applied := Applied{Changed: result.Changes, Commits: result.Commits, Notes: branchNotes(result)}
	if err != nil || request.DryRun {
		return applied, err
	}
	left, err := gitrepo.TipsLeft(ctx, t.batch, t.head.Base, t.project.path, t.git())
	if len(left) > 0 {
		applied.Notes = append(applied.Notes, "The branch carries only what is checked out. Other branches, tags or stashes stay in the sandbox: "+nameCommits(left)+".")
	} else if err == nil && len(request.Paths) == 0 && len(result.Missed) == 0 {
		_ = t.recordDelivery(ctx, result.Tip) // The branch stands, and the work only counts as unapplied still.
	}
	return applied, nil
}

// branchRequest adds the changes since the base to the plan.
func (t *turn) branchRequest(ctx context.Context, request ApplyRequest, plan *Plan) (gitrepo.BranchRequest, error) {
	selected := selection{newBlindSpots(t.rules, t.scanned.Hidden), t.ignored(ctx, t.present, t.head.Base), request.Paths}
	errChanges := selected.changes(ctx, t.batch, t.head.Base, t.present, plan.add)
	since, errSince := gitrepo.Head(ctx, t.batch, t.head.Base)
	owner, errOwner := t.origin(ctx)
	branch := gitrepo.BranchRequest{
		Project: t.project.path, Branch: request.Branch, Owner: owner, Guest: t.git(), DryRun: request.DryRun,
		Message: "Uncommitted changes of the sandbox " + t.Name, Changes: plan.Changed, Since: since, Covers: selected.covers,
	}
	for _, d := range plan.deltas {
		if selected.isIgnored(d) {
			branch.Force = append(branch.Force, d.Path)
		}
	}
	return branch, errors.Join(errChanges, errSince, errOwner)
}

func branchNotes(result gitrepo.BranchResult) (notes []string) {
	if len(result.Missed) > 0 {
		notes = append(notes, fmt.Sprintf("The branch does not carry the changes in %s, as with any submodule or nested repository; apply those paths without branch.", some(result.Missed)))
	}
	if len(result.Foreign) > 0 {
		notes = append(notes, fmt.Sprintf("The branch leaves out uncommitted changes that came from the project or were applied to it: %s. To include any, commit it in the sandbox.", some(result.Foreign)))
	}
	if len(result.Dropped) > 0 {
		notes = append(notes, fmt.Sprintf("This takes off the branch what the sandbox's HEAD no longer has: %s. The project's reflog keeps it.", nameCommits(result.Dropped)))
	}
	return notes
}

func nameCommits(commits []gitrepo.Commit) string {
	names := make([]string, len(commits))
	for i, commit := range commits {
		names[i] = commit.String()
	}
	return some(names)
}
