package cli

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

// statusPaths is how many changed files status names for each sandbox.
const statusPaths = 5

func newStatusCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "status",
		Short: "Show what waits for you in each sandbox",
		Long: `Show each sandbox's branch, its unapplied files and commits, whether the project has moved on, its
processes and its waiting approvals, and then the command to run next. With --sandbox, it shows only that one.

It starts no sandbox. A stopped one is shown as of its newest checkpoint.`,
		Example: "  sandbox-mcp status\n  sandbox-mcp status --json",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runStatus(cmd.Context(), g) },
	}
}

func runStatus(ctx context.Context, g *globals) error {
	var target service.Target
	if g.sandboxNamed {
		target.Sandbox = g.sandbox
	}
	status, err := call(ctx, g, (*service.Service).Status, target)
	if err != nil {
		return err
	}
	next, why := nextCommand(status.Sandboxes, g.sandboxNamed)
	result := struct {
		service.StatusResult
		Next string `json:"next"`
	}{status, next}
	return g.show(result, func(w io.Writer) {
		for _, s := range status.Sandboxes {
			writeStatus(w, s)
			fmt.Fprintln(w)
		}
		if len(status.Sandboxes) == 0 {
			writeLine(w, "This project has no sandboxes.")
		}
		writeLine(w, "Next, %s: %s", why, next)
	})
}

func writeStatus(w io.Writer, s service.SandboxStatus) {
	heading := s.Name + ": " + s.Status
	if s.Branch == "HEAD" {
		heading += ", on no branch"
	} else if s.Branch != "" {
		heading += ", on the branch " + s.Branch
	}
	writeLine(w, "%s", heading)
	row := func(label, format string, args ...any) {
		writeLine(w, "  %-10s %s", label, fmt.Sprintf(format, args...))
	}

	var work, paths []string
	for _, change := range s.Changed[:min(len(s.Changed), statusPaths)] {
		paths = append(paths, change.Path)
	}
	if s.ChangedCount > statusPaths {
		paths = append(paths, "…")
	}
	if s.ChangedCount > 0 {
		work = append(work, fmt.Sprintf("%s (%s)", text.Count(s.ChangedCount, "file"), strings.Join(paths, ", ")))
	}
	if s.CommitCount > 0 {
		work = append(work, text.Count(s.CommitCount, "commit"))
	}
	if s.OtherGit {
		work = append(work, "a stash or other work in git")
	}
	if len(s.Worktrees) > 0 {
		work = append(work, "uncommitted work in the git worktrees "+text.Some(s.Worktrees, statusPaths))
	}
	if len(s.UncheckedWorktrees) > 0 {
		work = append(work, "whatever is uncommitted in the git worktrees "+text.Some(s.UncheckedWorktrees, statusPaths))
	}
	switch {
	case s.Error != "":
		row("unapplied", "not known: %s", s.Error)
	case len(work) == 0:
		row("unapplied", "nothing")
	default:
		row("unapplied", "%s", strings.Join(work, ", "))
	}
	if s.Follows {
		row("project", "has moved on, and the sandbox will follow by itself")
	} else if s.ProjectMoved {
		row("project", "has moved on since the last pull")
	}
	if s.Processes > 0 {
		row("processes", "%d", s.Processes)
	}
	for _, approval := range s.Approvals {
		row("approval", "%s  %s: %s", approval.ID, approval.Tool, text.Shorten(approval.Subject, commandColumn))
	}
}

// nextCommand picks the most pressing thing to do. An agent that waits comes before work that does.
func nextCommand(sandboxes []service.SandboxStatus, named bool) (command, why string) {
	in := func(s service.SandboxStatus) string {
		if s.Name == service.DefaultSandbox && len(sandboxes) == 1 && !named {
			return program
		}
		return program + " --sandbox " + s.Name
	}
	for _, s := range sandboxes {
		if len(s.Approvals) > 0 {
			return program + " approvals", "to see what needs your answer"
		}
	}
	for _, s := range sandboxes {
		switch {
		case s.ChangedCount > 0 || s.Error != "":
			return in(s) + " diff", "to review the work before you apply it"
		case s.CommitCount > 0 || s.OtherGit:
			return in(s) + " apply --dry-run", "to see what would land"
		}
	}
	for _, s := range sandboxes {
		switch {
		case len(s.Worktrees)+len(s.UncheckedWorktrees) > 0:
			return in(s) + " shell", "to commit the work in those worktrees"
		case s.Processes > 0:
			return in(s) + " process", "to see what is running"
		case s.ProjectMoved && !s.Follows:
			return in(s) + " pull", "to bring in your changes"
		}
	}
	return program + " with claude", "to start an agent"
}
