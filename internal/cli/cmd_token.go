package cli

import (
	"context"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/support/text"
)

func newTokenCommand(g *globals) *cobra.Command {
	list := func(cmd *cobra.Command, _ []string) error {
		return runTokenList(cmd.Context(), g, tokenFilter(g, cmd, ""))
	}
	cmd := &cobra.Command{
		Use:     "token",
		Short:   "Manage the bearer tokens of the HTTP server",
		Long:    "Manage the bearer tokens of `serve --http`. A token names a user, whose sandboxes no other user can see.",
		Example: "  sandbox-mcp token create --user ann --org acme\n  sandbox-mcp token list",
		Args:    needs(0, 0),
		RunE:    list,
	}
	cmd.AddCommand(newTokenCreateCommand(g), newTokenRevokeCommand(g), &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List the tokens, without their secrets",
		Long:    "List the tokens, without their secrets, and who has signed in: all of them, or those of --user and --org.",
		Example: "  sandbox-mcp token list --org acme",
		Args:    needs(0, 0),
		RunE:    list,
	})
	return cmd
}

func runTokenList(ctx context.Context, g *globals, filter auth.TeamFilter) error {
	tokens, err := openTokens(ctx, g)
	if err != nil {
		return err
	}
	found, err := tokens.List(ctx, filter)
	if err != nil {
		return err
	}
	return g.show(tokenList{found}, func(w io.Writer) { writeTokens(w, found) })
}

func newTokenCreateCommand(g *globals) *cobra.Command {
	var lifetime time.Duration
	cmd := &cobra.Command{
		Use:     "create --user USER [--org ORG]",
		Short:   "Make a token, and print it",
		Long:    "Make a token, and print it alone. Only its hash is kept, so it cannot be shown again. A user may have several.",
		Example: "  sandbox-mcp token create --user ann\n  sandbox-mcp token create --user ci --org acme --expires 30d",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runTokenCreate(cmd.Context(), g, lifetime) },
	}
	cmd.Flags().Var(durationValue{&lifetime}, "expires", "how long it lasts (default: until it is revoked)")
	return cmd
}

func runTokenCreate(ctx context.Context, g *globals, lifetime time.Duration) error {
	tokens, err := openTokens(ctx, g)
	if err != nil {
		return err
	}
	secret, info, err := tokens.Create(ctx, g.identity, lifetime)
	if err != nil {
		return err
	}
	result := struct {
		Token string `json:"token"`
		auth.TeamToken
	}{secret, info}
	return g.show(result, func(w io.Writer) { writeLine(w, "%s", secret) })
}

func newTokenRevokeCommand(g *globals) *cobra.Command {
	var forget bool
	cmd := &cobra.Command{
		Use:   "revoke [ID]",
		Short: "End tokens, at once and on every replica",
		Long: `End one token by its id, or all those of --user, of --org, or of both. Without --org, --user covers that name in
every organisation. Their previews and open requests end too. The user's sandboxes stay.

For a user who signed in, it ends the access tokens issued so far. Disable the account at the issuer first, or the
client gets a new one.`,
		Example: "  sandbox-mcp token revoke --user ann\n  sandbox-mcp token revoke k2m7qxd4wp3a",
		Args:    needs(0, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return runTokenRevoke(cmd.Context(), g, tokenFilter(g, cmd, optional(args)), forget)
		},
	}
	cmd.Flags().BoolVar(&forget, "forget", false, "forget who signed in instead, so that the next account with that name gets its sandboxes")
	return cmd
}

func runTokenRevoke(ctx context.Context, g *globals, filter auth.TeamFilter, forget bool) error {
	tokens, err := openTokens(ctx, g)
	if err != nil {
		return err
	}
	revoke := tokens.Revoke
	if forget {
		revoke = tokens.Forget
	}
	revoked, err := revoke(ctx, filter)
	if err != nil {
		return err
	}
	return g.show(tokenList{revoked}, func(w io.Writer) {
		writeLine(w, "Revoked %s:", text.Count(len(revoked), "token"))
		writeTokens(w, revoked)
	})
}

func openTokens(ctx context.Context, g *globals) (auth.TeamTokens, error) {
	opened, err := g.service().Store(ctx, service.Caller{})
	if err != nil {
		return auth.TeamTokens{}, err
	}
	return auth.NewTeamTokens(opened.Records()), nil
}

func tokenFilter(g *globals, cmd *cobra.Command, id string) auth.TeamFilter {
	filter := auth.TeamFilter{ID: id, User: g.identity.User}
	if cmd.Flags().Changed("org") {
		filter.Org = &g.identity.Org
	}
	return filter
}

type tokenList struct {
	Tokens []auth.TeamToken `json:"tokens"`
}

func writeTokens(w io.Writer, tokens []auth.TeamToken) {
	rows := [][]string{{"ID", "USER", "ORG", "CREATED", "EXPIRES"}}
	for _, t := range tokens {
		rows = append(rows, []string{t.ID, t.User, t.Org, stamp(t.CreatedAt), stamp(t.ExpiresAt)})
	}
	if slices.ContainsFunc(tokens, func(t auth.TeamToken) bool { return t.Subject != "" }) {
		rows[0] = append(rows[0], "ACCOUNT")
		for i, t := range tokens {
			rows[i+1] = append(rows[i+1], text.Line(t.Subject))
		}
	}
	writeTable(w, rows)
}
