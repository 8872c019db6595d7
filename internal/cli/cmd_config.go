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
		Short: "Trust the project's sandbox-mcp.yaml and devcontainer.json",
		Long: `Show the project's sandbox-mcp.yaml, and record that you trust it. Until then it cannot reach this machine or
loosen your policy. A change to it, or to a file of the project that it runs here, ends the trust.
Then do the same for its devcontainer.json, which needs trust to build its Dockerfile or read this machine's variables.`,
		Example: "  sandbox-mcp trust\n  sandbox-mcp trust --revoke",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runTrust(cmd.Context(), g, opts) },
	}
	cmd.Flags().BoolVarP(&opts.yes, "yes", "y", false, "do not ask")
	cmd.Flags().BoolVar(&opts.revoke, "revoke", false, "forget the trust")
	cmd.MarkFlagsMutuallyExclusive("yes", "revoke")
	return cmd
}

// A trustResult is the review of sandbox-mcp.yaml, or of the devcontainer.json if the project has only that.
type trustResult struct {
	*config.Review
	Devcontainer *config.Review `json:"devcontainer,omitempty"` // if it has both
}

func runTrust(ctx context.Context, g *globals, opts trustOptions) error {
	places, err := config.Locate(g.flags)
	if err != nil {
		return err
	}
	if opts.revoke {
		// A file that does not load now must not get its trust back when it does.
		if err := config.RevokeDevcontainer(places); err != nil {
			return err
		}
	}
	own, err := config.ReviewTrust(places)
	if err != nil && !errors.Is(err, errs.NotFound) {
		return err
	}
	container, errContainer := config.ReviewDevcontainer(places)
	result := trustResult{own, container}
	switch unusable := errContainer != nil && !errors.Is(errContainer, errs.NotFound); {
	case own != nil && unusable:
		g.note("%s", errContainer.Error())
	case unusable:
		return errContainer
	case own == nil && container == nil:
		return err
	case own == nil:
		result = trustResult{Review: container}
	}

	var lines strings.Builder
	for _, review := range []*config.Review{result.Review, result.Devcontainer} {
		if review == nil {
			continue
		}
		done, err := changeTrust(ctx, g, review, opts)
		if err != nil {
			if lines.Len() > 0 {
				g.note("%s", strings.TrimSpace(lines.String()))
			}
			return err
		}
		review.Trusted = !opts.revoke
		writeLine(&lines, done, review.File)
	}
	return g.show(result, func(w io.Writer) { fmt.Fprint(w, lines.String()) })
}

// changeTrust returns the format of the line that says what it did.
func changeTrust(ctx context.Context, g *globals, review *config.Review, opts trustOptions) (string, error) {
	switch {
	case opts.revoke:
		return "%s is no longer trusted.", review.Revoke()
	case review.Trusted:
		return "%s is trusted already.", nil
	case opts.yes:
		return "Trusted %s.", review.Trust()
	default:
		return "Trusted %s.", askTrust(ctx, g, review)
	}
}

func askTrust(ctx context.Context, g *globals, review *config.Review) error {
	var shown strings.Builder
	showFile := func(path, content string) {
		writeLine(&shown, "%s:", path)
		writeIndented(&shown, "  | ", strings.ReplaceAll(content, "\r\n", "\n"))
	}
	showFile(review.File, review.Content)
	if build := review.Build; build != nil {
		showFile(build.Dockerfile, build.Content)
		writeLine(&shown, "The build can copy and run the files in %s, and the trust does not cover those.", build.Context)
	}
	if len(review.Keys) > 0 {
		writeLine(&shown, "It needs trust for: %s", strings.Join(review.Keys, ", "))
	}
	if len(review.Commands) > 0 {
		writeLine(&shown, "It runs these files on this machine, so read them too: %s", strings.Join(review.Commands, ", "))
	}
	if len(review.Ignored) > 0 {
		writeLine(&shown, "These keys are ignored, trusted or not: %s", strings.Join(review.Ignored, ", "))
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
