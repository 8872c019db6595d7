package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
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

type trustOptions struct{ yes, revoke bool }

func newTrustCommand(g *globals) *cobra.Command {
	var opts trustOptions
	cmd := &cobra.Command{
		Use:   "trust",
		Short: "Let the project's sandbox-mcp.yaml set any key",
		Long: `Show the project's sandbox-mcp.yaml, and record that you trust it. Until then it cannot reach this machine or
loosen your policy. A change to it, or to a file of the project that it runs here, ends the trust.`,
		Example: "  sandbox-mcp trust\n  sandbox-mcp trust --revoke",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runTrust(cmd.Context(), g, opts) },
	}
	cmd.Flags().BoolVarP(&opts.yes, "yes", "y", false, "do not ask")
	cmd.Flags().BoolVar(&opts.revoke, "revoke", false, "forget the trust")
	cmd.MarkFlagsMutuallyExclusive("yes", "revoke")
	return cmd
}

func runTrust(ctx context.Context, g *globals, opts trustOptions) error {
	places, err := config.Locate(g.flags)
	if err != nil {
		return err
	}
	review, err := config.ReviewTrust(places)
	if err != nil {
		return err
	}
	done := "Trusted %s."
	switch {
	case opts.revoke:
		done, err = "%s is no longer trusted.", review.Revoke()
	case review.Trusted:
		done = "%s is trusted already."
	case opts.yes:
		err = review.Trust()
	default:
		err = askTrust(ctx, g, review)
	}
	if err != nil {
		return err
	}
	review.Trusted = !opts.revoke
	return g.show(review, func(w io.Writer) { writeLine(w, done, review.File) })
}

func askTrust(ctx context.Context, g *globals, review *config.Review) error {
	var shown strings.Builder
	writeLine(&shown, "%s:", review.File)
	writeIndented(&shown, "  | ", strings.ReplaceAll(review.Content, "\r\n", "\n"))
	if len(review.Keys) > 0 {
		writeLine(&shown, "It needs trust for: %s", strings.Join(review.Keys, ", "))
	}
	if len(review.Commands) > 0 {
		writeLine(&shown, "It runs these files on this machine, so read them too: %s", strings.Join(review.Commands, ", "))
	}
	answer, err := g.ask(ctx, shown.String()+"Trust it? [y/N] ")
	switch {
	case errors.Is(err, errNoAnswer):
		g.note("%s", strings.TrimSpace(shown.String()))
		return errs.ApprovalRequired.Errorf("%s is not trusted, as nobody answered on a terminal; read it, then run `%s trust --yes`", review.File, program)
	case err != nil:
		return err
	case !isYes(answer):
		return errs.Denied.Errorf("%s stays untrusted", review.File)
	}
	return review.Trust()
}

func newStrategiesCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:     "strategies",
		Short:   "List the strategies, and check the custom ones",
		Example: "  sandbox-mcp strategies",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runStrategies(cmd.Context(), g) },
	}
}

func runStrategies(ctx context.Context, g *globals) error {
	result, err := g.service().Strategies(ctx, g.caller())
	if err != nil {
		return err
	}
	return g.show(result, func(w io.Writer) {
		for _, name := range result.Strategies {
			if name == result.InUse {
				name += " (in use)"
			}
			writeLine(w, "%s", name)
		}
	})
}
