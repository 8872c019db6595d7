package cli

import (
	"context"
	"io"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
)

func newAdoptCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "adopt PATH",
		Short: "Take over the sandboxes of the project that was at PATH",
		Long: `Make this folder the project that was at PATH, with its sandboxes, trust and approvals. They follow a project
that moves by themselves; this is for when that could not be told, or you want a copy to have them instead.`,
		Example: "  sandbox-mcp adopt ~/src/old-name",
		Args:    needs(1, 1),
		RunE:    func(cmd *cobra.Command, args []string) error { return runAdopt(cmd.Context(), g, args[0]) },
	}
}

func runAdopt(ctx context.Context, g *globals, path string) error {
	former, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	return perform(ctx, g, (*service.Service).Adopt, former, func(w io.Writer, r service.AdoptResult) {
		writeLine(w, "Adopted %s.", strings.Join(r.Sandboxes, ", "))
	})
}
