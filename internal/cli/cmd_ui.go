package cli

import (
	"context"
	"io"
	"log/slog"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/review"
)

func newUICommand(g *globals) *cobra.Command {
	var port uint16
	cmd := &cobra.Command{
		Use:   "ui",
		Short: "Review the agent's work in a browser",
		Long: `Serve a page with the project's sandboxes, their commands, checkpoints and diffs, and the approvals that
wait, until Ctrl-C. It listens on this machine's loopback. Whoever has its address can approve and apply.`,
		Example: "  sandbox-mcp ui\n  sandbox-mcp ui --port 7777 --json",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runUI(cmd.Context(), g, port) },
	}
	cmd.Flags().Uint16Var(&port, "port", 0, "the `port` to listen on (default: any free one)")
	return cmd
}

func runUI(ctx context.Context, g *globals, port uint16) error {
	options := review.Options{Service: g.serviceOptions(g.logger(slog.LevelWarn)), Port: int(port), Tenant: g.identity.Tenant(), Sandbox: g.namedSandbox()}
	return review.Serve(ctx, options, func(url string) error {
		defer g.note("Open this address in a browser. Press Ctrl-C to close the page.")
		return g.show(struct {
			URL string `json:"url"`
		}{url}, func(w io.Writer) { writeLine(w, "%s", url) })
	})
}
