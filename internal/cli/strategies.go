package cli

import (
	"io"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
)

func (a *app) strategiesCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "strategies",
		Short:   "List the strategies, and check the custom ones",
		Example: "  sandbox-mcp strategies",
		Args:    needs(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.withService(cmd.Context(), func(svc *service.Service) error {
				result, err := svc.Strategies(cmd.Context(), a.caller())
				if err != nil {
					return err
				}
				return a.show(result, func(w io.Writer) {
					for _, name := range result.Strategies {
						if name == result.InUse {
							name += " (in use)"
						}
						writeLine(w, "%s", name)
					}
				})
			})
		},
	}
}
