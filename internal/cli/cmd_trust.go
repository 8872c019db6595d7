package cli

import (
	"context"
	"errors"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
)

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
