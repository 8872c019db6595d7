package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

type applyOptions struct {
	branch                  string
	dryRun, undo, noCommits bool
}

func newApplyCommand(g *globals) *cobra.Command {
	var opts applyOptions
	cmd := &cobra.Command{
		Use:   "apply [PATH...]",
		Short: "Write the sandbox's changes to the project",
		Long: `Merge the sandbox's changes into the project, all or nothing. Its commits land on the branch that they
were made on. An edit of yours is never overwritten: if it conflicts, nothing is written, and pull is the way
out. It needs no approval, so read the diff or a dry run first.

While several of default, default-2, ... have unapplied work, it needs --sandbox.`,
		Example: `  sandbox-mcp apply --dry-run
  sandbox-mcp apply src/ README.md
  sandbox-mcp apply --branch agent/fix-login
  sandbox-mcp apply --undo`,
		Args: func(_ *cobra.Command, args []string) error {
			if opts.undo && len(args) > 0 {
				return errors.New("--undo puts back all of the last apply, and takes no paths")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error { return runApply(cmd.Context(), g, opts, args) },
	}
	cmd.Flags().BoolVarP(&opts.dryRun, "dry-run", "n", false, "list what would be written")
	cmd.Flags().StringVar(&opts.branch, "branch", "", "commit to the branch of this `name`, and leave your working tree alone")
	cmd.Flags().BoolVar(&opts.undo, "undo", false, "put back what the last apply changed, unless that has changed since; repeat it to go further back")
	cmd.Flags().BoolVar(&opts.noCommits, "no-commits", false, "write the files alone, and leave the sandbox's commits behind")
	cmd.MarkFlagsMutuallyExclusive("no-commits", "undo")
	cmd.MarkFlagsMutuallyExclusive("no-commits", "branch")
	cmd.MarkFlagsMutuallyExclusive("undo", "dry-run")
	cmd.MarkFlagsMutuallyExclusive("undo", "branch")
	return cmd
}

func runApply(ctx context.Context, g *globals, opts applyOptions, paths []string) error {
	if opts.undo {
		return perform(ctx, g, (*service.Service).UndoApply, service.UndoRequest{}, writeUndone)
	}
	request := service.ApplyRequest{Paths: paths, DryRun: opts.dryRun, Branch: opts.branch}
	if opts.noCommits {
		request.Commits = new(false)
	}
	result, err := withApprovals(ctx, g, func(caller service.Caller, _ *progress) (service.ApplyResult, error) {
		if err := refuseToGuess(ctx, g, caller); err != nil {
			return service.ApplyResult{}, err
		}
		result, err := g.service().Apply(ctx, caller, request)
		if err == nil && result.ChangedCount == 0 && len(result.Branches) == 0 {
			result.Notices = append(result.Notices, workElsewhere(ctx, g, caller)...)
		}
		return result, err
	})
	if err != nil {
		return err
	}
	return g.show(result, func(w io.Writer) { writeApplied(w, result) })
}

// refuseToGuess fails if no sandbox was named and several agents have work, any of which may be meant.
func refuseToGuess(ctx context.Context, g *globals, caller service.Caller) error {
	if g.sandboxNamed {
		return nil
	}
	found, err := g.service().DefaultWork(ctx, caller)
	if err != nil || len(found) < 2 {
		return err
	}
	var list strings.Builder
	for _, work := range found {
		fmt.Fprintf(&list, "\n  %s has %s", work.Sandbox, text.Line(work.Summary))
	}
	return errs.Conflict.Errorf("several sandboxes have work, so nothing was applied; choose one with --sandbox NAME:%s", list.String())
}

func writeApplied(w io.Writer, r service.ApplyResult) {
	verb, place := "Applied", "the project"
	if r.DryRun {
		verb = "Would apply"
	}
	if r.Branch != "" {
		place = "the branch " + r.Branch
	}
	writeChanges(w, r.Changes)
	for _, branch := range r.Branches {
		for _, commit := range branch.Commits {
			writeLine(w, "commit    %s", commit)
		}
		for _, change := range branch.Changed {
			writeLine(w, "  %-9s %s", change.Operation, change.Path)
		}
	}
	switch {
	case r.ChangedCount > 0 || r.Branch != "":
		writeLine(w, "%s %s to %s.", verb, text.Count(r.ChangedCount, "change"), place)
	case len(r.Branches) == 0:
		writeLine(w, "Nothing to apply.")
	}
	for _, branch := range r.Branches {
		if r.Branch == "" {
			writeLine(w, "%s %s.", verb, branch.Summary)
		}
	}
}

func writeUndone(w io.Writer, r service.ApplyResult) {
	writeChanges(w, r.Changes)
	writeLine(w, "Put back %s in the project.", text.Count(r.ChangedCount, "file"))
	for _, branch := range r.Branches {
		writeLine(w, "In git, %s.", branch.Summary)
	}
}

func newPullCommand(g *globals) *cobra.Command {
	request := service.PullRequest{OnConflict: "fail"}
	cmd := &cobra.Command{
		Use:     "pull [PATH...]",
		Short:   "Bring the project's changes into the sandbox",
		Example: "  sandbox-mcp pull\n  sandbox-mcp pull --on-conflict markers",
		RunE:    func(cmd *cobra.Command, args []string) error { return runPull(cmd.Context(), g, request, args) },
	}
	choiceFlag(cmd, &request.OnConflict, "on-conflict", "change nothing, write conflict markers, or take one side", "fail", "markers", "project", "sandbox")
	return cmd
}

func runPull(ctx context.Context, g *globals, request service.PullRequest, paths []string) error {
	request.Paths = paths
	return perform(ctx, g, (*service.Service).Pull, request, func(w io.Writer, r service.PullResult) {
		writeChanges(w, r.Changes)
		for _, path := range r.Conflicts {
			writeLine(w, "conflict  %s (%s)", path, request.OnConflict)
		}
		writeLine(w, "Pulled %s into the sandbox.", text.Count(r.ChangedCount, "change"))
	})
}
