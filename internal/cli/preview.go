package cli

import (
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
)

func (a *app) previewCommand() *cobra.Command {
	request := service.PreviewRequest{Protocol: "http"}
	cmd := &cobra.Command{
		Use:     "preview PORT",
		Short:   "Open a port of the sandbox on this machine",
		Long:    "Open a port of the sandbox on this machine's loopback, print its URL, and keep it open until Ctrl-C.",
		Example: "  sandbox-mcp preview 3000\n  sandbox-mcp preview 5432 --protocol tcp",
		Args: cobra.MatchAll(needs(1, 1), func(_ *cobra.Command, args []string) error {
			port, err := strconv.ParseUint(args[0], 10, 16)
			if err != nil || port == 0 {
				return fmt.Errorf("%q is not a port from 1 to 65535", args[0])
			}
			request.Port = int(port)
			return nil
		}),
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx := cmd.Context()
			return a.withService(ctx, func(svc *service.Service) error {
				result, err := call(ctx, a, svc, (*service.Service).Preview, request)
				if err != nil {
					return err
				}
				if err := a.show(result, func(w io.Writer) { writeLine(w, "%s", result.URL) }); err != nil {
					return err
				}
				a.notices(result)
				a.note("Press Ctrl-C to close it.")
				<-ctx.Done()
				return nil
			})
		},
	}
	choiceFlag(cmd, &request.Protocol, "protocol", "what the port speaks", "http", "tcp", "vnc")
	return cmd
}
