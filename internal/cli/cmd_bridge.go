package cli

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"maps"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/bridge"
	"sandbox-mcp/internal/bridge/ngrok"
	"sandbox-mcp/internal/support/text"
)

func newBridgeCommand(g *globals) *cobra.Command {
	var opts bridge.RemoteOptions
	cmd := &cobra.Command{
		Use:   "bridge",
		Short: "Offer the host's tools to a sandbox that runs elsewhere",
		Long: `Serve the tools, servers and routes under bridge in the configuration to a sandbox that runs elsewhere,
print the variables that it needs, and go on until Ctrl-C, which revokes its tokens.

The sandboxes that sandbox-mcp runs itself have the bridge already.`,
		Example: `  sandbox-mcp bridge --json
  NGROK_AUTHTOKEN=... sandbox-mcp bridge --ngrok --sandbox cloud
  sandbox-mcp bridge --listen 127.0.0.1:8700`,
		Args: needs(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error { return runBridge(cmd.Context(), g, opts) },
	}
	flags := cmd.Flags()
	flags.BoolVar(&opts.Tunnel, "ngrok", false, "reach the bridge through ngrok, with the token in $"+ngrok.TokenVariable)
	flags.StringVar(&opts.Listen, "listen", "", "the `address` to listen on (default: a free port on loopback)")
	flags.BoolVar(&opts.Elicit, "elicit", false, "let the MCP client ask you for approvals; never give its token to an agent")
	cmd.MarkFlagsMutuallyExclusive("ngrok", "listen")
	return cmd
}

func runBridge(ctx context.Context, g *globals, opts bridge.RemoteOptions) error {
	opts.Log = g.logger(slog.LevelWarn)
	remote, err := openBridge(ctx, g, opts)
	if err != nil {
		return err
	}
	if err := g.show(remote.Access, func(w io.Writer) { writeAccess(w, remote.Access) }); err != nil {
		return errors.Join(err, remote.Close(ctx))
	}
	g.note("Press Ctrl-C to close the bridge. `%s approvals` lists the calls that wait for you.", program)
	return awaitBridge(ctx, remote)
}

func openBridge(ctx context.Context, g *globals, opts bridge.RemoteOptions) (*bridge.Remote, error) {
	opts.Version, opts.NgrokToken = buildVersion().Version, os.Getenv(ngrok.TokenVariable)
	return bridge.Open(ctx, g.service(), g.caller(), opts)
}

// awaitBridge closes a bridge once ctx or its tunnel has ended.
func awaitBridge(ctx context.Context, remote *bridge.Remote) error {
	select {
	case <-ctx.Done():
	case <-remote.Done():
	}
	return remote.Close(ctx)
}

func writeAccess(w io.Writer, access bridge.Access) {
	export := func(name, value string) { writeLine(w, "export %s=%s", name, text.Quote(value)) }
	export(bridge.URLVariable, access.URL)
	export(bridge.TokenVariable, access.Token)
	export(bridge.RefreshVariable, access.RefreshToken)
	for _, name := range slices.Sorted(maps.Keys(access.Routes)) {
		export(bridge.RouteVariable(name), access.Routes[name])
	}
	if access.Listen != "" {
		writeLine(w, "# Your proxy must lead to %s.", access.Listen)
	}
}
