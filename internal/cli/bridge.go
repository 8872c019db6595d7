package cli

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/bridge"
	"sandbox-mcp/internal/bridge/ngrok"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

func (a *app) bridgeCommand() *cobra.Command {
	var options bridge.RemoteOptions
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
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx := cmd.Context()
			return a.withService(ctx, func(svc *service.Service) error {
				remote, err := a.openBridge(ctx, svc, a.logger(slog.LevelWarn), options)
				if err != nil {
					return err
				}
				if err := a.show(remote.Access, func(w io.Writer) { writeAccess(w, remote.Access) }); err != nil {
					return errors.Join(err, remote.Close(ctx))
				}
				a.note("Press Ctrl-C to close the bridge. `%s approvals` lists the calls that wait for you.", program)
				return awaitBridge(ctx, remote)
			})
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&options.Tunnel, "ngrok", false, "reach the bridge through ngrok, with the token in $"+ngrok.TokenVariable)
	flags.StringVar(&options.Listen, "listen", "", "the `address` to listen on (default: a free port on loopback)")
	flags.BoolVar(&options.Elicit, "elicit", false, "let the MCP client ask you for approvals; never give its token to an agent")
	cmd.MarkFlagsMutuallyExclusive("ngrok", "listen")
	return cmd
}

func (a *app) openBridge(ctx context.Context, svc *service.Service, log *slog.Logger, options bridge.RemoteOptions) (*bridge.Remote, error) {
	options.Version, options.Log, options.NgrokToken = buildVersion().Version, log, os.Getenv(ngrok.TokenVariable)
	return bridge.Open(ctx, svc, a.caller(), options)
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

// besideTunnel opens the bridge, and nothing else, through ngrok for as long as another door is open.
// A tunnel that ends later does not take the server with it.
func (a *app) besideTunnel(wanted bool, open door) door {
	if !wanted {
		return open
	}
	return func(ctx context.Context, svc *service.Service, log *slog.Logger) error {
		remote, err := a.openBridge(ctx, svc, log, bridge.RemoteOptions{Tunnel: true})
		if err != nil {
			return err
		}
		life, end := context.WithCancel(ctx)
		var closing sync.WaitGroup
		defer closing.Wait()
		defer end()
		closing.Go(func() {
			if err := awaitBridge(life, remote); err != nil {
				log.Warn("the bridge has closed", "error", err)
			}
		})
		file, err := saveAccess(svc, remote.Access)
		if err != nil {
			return err
		}
		defer os.Remove(file)
		log.Info("the bridge is open", "url", remote.Access.URL, "tokens", file)
		return open(ctx, svc, log)
	}
}

// saveAccess uses a file that only the user can read: a server's output is its protocol, and clients
// keep its log.
func saveAccess(svc *service.Service, access bridge.Access) (string, error) {
	loaded, err := svc.Config(service.Caller{})
	if err != nil {
		return "", err
	}
	file, err := os.CreateTemp(loaded.Places.StateDir, "bridge-*.json")
	if err != nil {
		return "", err
	}
	if err := errors.Join(json.NewEncoder(file).Encode(access), file.Close()); err != nil {
		return "", errors.Join(err, os.Remove(file.Name()))
	}
	return file.Name(), nil
}
