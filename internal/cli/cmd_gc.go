package cli

import (
	"context"
	"io"
	"time"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

const defaultGrace = 24 * time.Hour

func newGCCommand(g *globals) *cobra.Command {
	request := service.GCRequest{Grace: defaultGrace}
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Clean up idle sandboxes and free disk space",
		Long: `Stop and remove the sandboxes whose lifecycle says so, prune old automatic checkpoints, and free what no
checkpoint needs. It is safe beside running servers, and refuses a damaged store.`,
		Example: "  sandbox-mcp gc --dry-run\n  sandbox-mcp gc --grace 0s",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runGC(cmd.Context(), g, request) },
	}
	cmd.Flags().Var(durationValue{&request.Grace}, "grace", "keep what was stored more recently than this")
	cmd.Flags().BoolVarP(&request.DryRun, "dry-run", "n", false, "say what would go, and change nothing")
	return cmd
}

func runGC(ctx context.Context, g *globals, request service.GCRequest) error {
	return perform(ctx, g, (*service.Service).GC, request, func(w io.Writer, r service.GCResult) {
		stopped, removed, freed := "Stopped", "Removed", "Freed"
		if request.DryRun {
			stopped, removed, freed = "Would stop", "Would remove", "Would free"
		}
		for _, name := range r.Stopped {
			writeLine(w, "%s %s.", stopped, name)
		}
		for _, name := range r.Removed {
			writeLine(w, "%s %s.", removed, name)
		}
		writeLine(w, "%s %s in %s.", freed, text.Size(r.FreedBytes), text.Count(r.Objects, "object"))
	})
}
