package cli

import (
	"context"
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
)

func newPreviewCommand(g *globals) *cobra.Command {
	request := service.PreviewRequest{Protocol: "http"}
	var hostPort uint16
	cmd := &cobra.Command{
		Use:   "preview PORT",
		Short: "Open a port of the sandbox on this machine",
		Long: "Open a port of the sandbox on this machine's loopback, print its URL, and keep it open until Ctrl-C, or until the sandbox stops.\n" +
			"It takes another port than the one inside, which stays free for your own server.",
		Example: "  sandbox-mcp preview 3000\n  sandbox-mcp preview 5432 --protocol tcp --host-port 15432\n  sandbox-mcp preview 3000 --close",
		Args: cobra.MatchAll(needs(1, 1), func(_ *cobra.Command, args []string) error {
			port, err := strconv.ParseUint(args[0], 10, 16)
			if err != nil || port == 0 {
				return fmt.Errorf("%q is not a port from 1 to 65535", args[0])
			}
			request.Port, request.HostPort = int(port), int(hostPort)
			return nil
		}),
		RunE: func(cmd *cobra.Command, _ []string) error { return runPreview(cmd.Context(), g, request) },
	}
	choiceFlag(cmd, &request.Protocol, "protocol", "what the port speaks", "http", "tcp", "vnc")
	cmd.Flags().Uint16Var(&hostPort, "host-port", 0, "take this `PORT` of this machine")
	cmd.Flags().BoolVar(&request.Close, "close", false, "end the port's previews, also those that an agent opened")
	return cmd
}

func runPreview(ctx context.Context, g *globals, request service.PreviewRequest) error {
	result, err := call(ctx, g, (*service.Service).Preview, request)
	if err != nil {
		return err
	}
	err = g.show(result, func(w io.Writer) {
		if !request.Close {
			writeLine(w, "%s", result.URL)
		}
	})
	if err != nil || request.Close {
		return err
	}
	g.note("Press Ctrl-C to close it.")
	select {
	case <-ctx.Done():
	case <-result.Ended():
		g.note("The preview has ended: it was closed, or the sandbox stopped.")
	}
	return nil
}
