package cli

import (
	"context"
	"io"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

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
