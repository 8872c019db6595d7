package cli

import (
	"io"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/review"
)

func (a *app) uiCommand() *cobra.Command {
	var port uint16
	cmd := &cobra.Command{
		Use:   "ui",
		Short: "Review the agent's work in a browser",
		Long: `Serve a page with the project's sandboxes, their commands, checkpoints and diffs, and the approvals that
wait, until Ctrl-C. It listens on this machine's loopback. Whoever has its address can approve and apply.`,
		Example: "  sandbox-mcp ui\n  sandbox-mcp ui --port 7777 --json",
		Args:    needs(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			options := review.Options{Service: a.serviceOptions(), Port: int(port), Tenant: a.caller().Tenant}
			if a.sandboxNamed {
				options.Sandbox = a.sandbox
			}
			return review.Serve(cmd.Context(), options, func(url string) error {
				defer a.note("Open this address in a browser. Press Ctrl-C to close the page.")
				return a.show(struct {
					URL string `json:"url"`
				}{url}, func(w io.Writer) { writeLine(w, "%s", url) })
			})
		},
	}
	cmd.Flags().Uint16Var(&port, "port", 0, "the `port` to listen on (default: any free one)")
	return cmd
}
