package workspace

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// gitTimeout bounds one run of git in the sandbox, whose configuration may make it do anything.
const gitTimeout = 5 * time.Minute

// guestGit lets package gitrepo run git inside the sandbox.
func (w *Workspace) guestGit() gitrepo.Guest {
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

// planBranch plans an apply that puts the work on a branch, and leaves the project's working tree alone.
func (o *outgoing) planBranch(ctx context.Context, request ApplyRequest) (*Plan, error) {
	if err := o.checkPaths(ctx, request.Paths, o.present, o.head.Base); err != nil {
		return nil, err
	}
	work, err := o.difference(ctx)
	if err != nil {
		return nil, err
	}
	branch := gitrepo.BranchRequest{
		Branch: request.Branch, Guest: o.guestGit(), Sandbox: o.Name, Changes: work.Changed, Covers: o.selected.covers,
	}
	for _, d := range work.deltas {
		if o.selected.isIgnored(d) {
			branch.Force = append(branch.Force, d.Path)
		}
	}
	planned, err := o.git.PlanBranch(branch)
	if err != nil {
		return nil, err
	}
	plan := &Plan{from: o.projectScan.root, to: o.projectScan.root}
	if plan.base, plan.baseGits, err = o.git.NewBase(planned.Plan, o.head.Base); err != nil {
		return nil, err
	}
	if planned.New != planned.Old {
		plan.landings = []gitrepo.Landing{planned.Landing}
	}
	if len(planned.NotCarried) > 0 {
		plan.Notes = append(plan.Notes, fmt.Sprintf("The branch does not carry the changes in %s, as with any submodule or nested repository; apply those without a branch.", listPaths(planned.NotCarried)))
	}
	ignored := o.ignored(ctx, o.head.Base)
	if foreign := slices.DeleteFunc(planned.LeftOut, func(path string) bool { return ignored.Ignored(path, false) }); len(foreign) > 0 {
		plan.Notes = append(plan.Notes, fmt.Sprintf("The branch leaves out uncommitted changes that came from the project or were applied to it: %s. To include any, commit it in the sandbox.", listPaths(foreign)))
	}
	if left := o.git.Unapplied([]gitrepo.Landing{planned.Landing}); len(left) > 0 {
		plan.Notes = append(plan.Notes, "The branch carries only what is checked out. These stay in the sandbox: "+listPaths(left)+".")
	}
	return plan, o.describe(ctx, plan, request.Audience)
}
