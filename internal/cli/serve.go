package cli

import (
	"context"
	"errors"
	"log/slog"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/tools"
	"sandbox-mcp/internal/tools/team"
)

// A door serves clients until ctx ends or they leave, neither of which is an error.
type door func(ctx context.Context, svc *service.Service, log *slog.Logger) error

func (a *app) serveCommand() *cobra.Command {
	var web team.Options
	var tunnel bool
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the MCP server",
		Long: `Run the MCP server on standard input and output. An agent's client starts this command; see install.

Without --sandbox it takes the first of default, default-2, ... that no other agent is using.

Logs go to standard error. The end of the input, SIGINT and SIGTERM all finish the run in order.

With --http it serves a team at /mcp instead. Each request needs a token, which names its user; see token.
Logs are then JSON, and a signal starts a drain.`,
		Example: `  sandbox-mcp serve
  sandbox-mcp serve --project ~/src/shop --sandbox review
  sandbox-mcp serve --http :8443 --tls-cert cert.pem --tls-key key.pem --public-url https://mcp.example.com:8443`,
		Args:        needs(0, 0),
		Annotations: map[string]string{stdoutIsProtocol: ""},
		RunE: func(cmd *cobra.Command, _ []string) error {
			if a.identity.User != "" {
				return errs.InvalidArgument.Errorf("a server's users come from their tokens; leave out --user and --org")
			}
			if webFlagsGiven(cmd) {
				return a.serveTeam(cmd.Context(), web, tunnel)
			}
			return a.serve(cmd.Context(), a.besideTunnel(tunnel, a.stdioDoor))
		},
	}
	addWebFlags(cmd, &web)
	cmd.Flags().BoolVar(&tunnel, "ngrok", false, "also open the bridge, and nothing else, through ngrok, with the token in $NGROK_AUTHTOKEN")
	return cmd
}

// serve keeps a service for as long as its door is open. Clients end their servers with a signal, so
// here one is a finish and no abort.
func (a *app) serve(ctx context.Context, open door) error {
	log := a.logger(slog.LevelInfo)
	options := a.serviceOptionsWith(log)
	options.Serving = true
	svc := service.New(options)
	err := open(ctx, svc, log)
	if a.readerLeft(err) {
		err = nil
	}
	return errors.Join(err, closeService(ctx, svc, sandbox.Ending{Err: err}))
}

func (a *app) stdioDoor(ctx context.Context, svc *service.Service, log *slog.Logger) error {
	if isTerminal(a.stdin) {
		a.note("Waiting for an MCP client on standard input. To add this server to one, run `%s install`.", program)
	}
	options := tools.Options{Version: buildVersion().Version, Log: log}
	if a.sandboxNamed {
		options.Sandbox = a.sandbox
	}
	return tools.ServeStdio(ctx, svc, options, a.stdin, a.stdout)
}
