package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/config"
)

func (a *app) configCommand() *cobra.Command {
	var schema bool
	cmd := &cobra.Command{
		Use:   "config",
		Short: "Show the configuration in force, and where each value came from",
		Example: `  sandbox-mcp config
  sandbox-mcp config --schema > sandbox-mcp.schema.json`,
		Args: needs(0, 0),
		RunE: func(*cobra.Command, []string) error {
			if schema {
				_, err := fmt.Fprintln(a.stdout, strings.TrimSpace(config.Schema()))
				return err
			}
			loaded, err := a.load()
			if err != nil {
				return err
			}
			report := loaded.Report()
			return a.show(report, func(w io.Writer) { fmt.Fprintln(w, strings.TrimSpace(report.String())) })
		},
	}
	cmd.Flags().BoolVar(&schema, "schema", false, "print the JSON Schema of a configuration file, for editors")
	return cmd
}
