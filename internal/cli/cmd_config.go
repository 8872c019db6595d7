package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/config"
)

func newConfigCommand(g *globals) *cobra.Command {
	var schema bool
	cmd := &cobra.Command{
		Use:   "config",
		Short: "Show the configuration in force, and where each value came from",
		Example: `  sandbox-mcp config
  sandbox-mcp config --schema > sandbox-mcp.schema.json`,
		Args: needs(0, 0),
		RunE: func(*cobra.Command, []string) error { return runConfig(g, schema) },
	}
	cmd.Flags().BoolVar(&schema, "schema", false, "print the JSON Schema of a configuration file, for editors")
	return cmd
}

func runConfig(g *globals, schema bool) error {
	if schema {
		_, err := fmt.Fprintln(g.stdout, strings.TrimSpace(config.Schema()))
		return err
	}
	places, err := config.Locate(g.flags)
	if err != nil {
		return err
	}
	loaded, err := config.Load(places)
	if err != nil {
		return err
	}
	report := loaded.Report()
	return g.show(report, func(w io.Writer) { fmt.Fprintln(w, strings.TrimSpace(report.String())) })
}
