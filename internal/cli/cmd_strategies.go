package cli

import (
	"context"
	"io"

	"github.com/spf13/cobra"
)

func newStrategiesCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:     "strategies",
		Short:   "List the strategies, and check the custom ones",
		Example: "  sandbox-mcp strategies",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runStrategies(cmd.Context(), g) },
	}
}

func runStrategies(ctx context.Context, g *globals) error {
	result, err := g.service().Strategies(ctx, g.caller())
	if err != nil {
		return err
	}
	return g.show(result, func(w io.Writer) {
		for _, name := range result.Strategies {
			if name == result.InUse {
				name += " (in use)"
			}
			writeLine(w, "%s", name)
		}
	})
}
