package cli

import (
	"context"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/support/text"
)

func (a *app) tokenCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "token",
		Short:   "Manage the bearer tokens of the HTTP server",
		Long:    "Manage the bearer tokens of `serve --http`. A token names a user, whose sandboxes no other user can see.",
		Example: "  sandbox-mcp token create --user ann --org acme\n  sandbox-mcp token list",
		Args:    needs(0, 0),
		RunE:    a.listTokens,
	}
	cmd.AddCommand(a.tokenCreateCommand(), a.tokenRevokeCommand(), &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List the tokens, without their secrets",
		Long:    "List the tokens, without their secrets: all of them, or those of --user and --org.",
		Example: "  sandbox-mcp token list --org acme",
		Args:    needs(0, 0),
		RunE:    a.listTokens,
	})
	return cmd
}

// checkIdentity keeps an unset shell variable, or an organisation alone, from meaning somebody else.
func (a *app) checkIdentity(cmd *cobra.Command) error {
	selectsTokens := strings.HasPrefix(cmd.CommandPath(), program+" token")
	if cmd.Flags().Changed("user") || a.identity.Org != "" && !selectsTokens {
		return a.identity.Check()
	}
	return nil
}

func (a *app) withTokens(ctx context.Context, work func(auth.TeamTokens) error) error {
	return a.withService(ctx, func(svc *service.Service) error {
		opened, err := svc.Store(ctx, service.Caller{})
		if err != nil {
			return err
		}
		return work(auth.NewTeamTokens(opened.Records()))
	})
}

func (a *app) tokenCreateCommand() *cobra.Command {
	var lifetime time.Duration
	cmd := &cobra.Command{
		Use:     "create --user USER [--org ORG]",
		Short:   "Make a token, and print it",
		Long:    "Make a token, and print it alone. Only its hash is kept, so it cannot be shown again. A user may have several.",
		Example: "  sandbox-mcp token create --user ann\n  sandbox-mcp token create --user ci --org acme --expires 30d",
		Args:    needs(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.withTokens(cmd.Context(), func(tokens auth.TeamTokens) error {
				secret, info, err := tokens.Create(cmd.Context(), a.identity, lifetime)
				if err != nil {
					return err
				}
				result := struct {
					Token string `json:"token"`
					auth.TeamToken
				}{secret, info}
				return a.show(result, func(w io.Writer) { writeLine(w, "%s", secret) })
			})
		},
	}
	cmd.Flags().Var(durationValue{&lifetime}, "expires", "how long it lasts (default: until it is revoked)")
	return cmd
}

type tokenList struct {
	Tokens []auth.TeamToken `json:"tokens"`
}

func (a *app) tokenFilter(cmd *cobra.Command, id string) auth.TeamFilter {
	filter := auth.TeamFilter{ID: id, User: a.identity.User}
	if cmd.Flags().Changed("org") {
		filter.Org = &a.identity.Org
	}
	return filter
}

func (a *app) listTokens(cmd *cobra.Command, _ []string) error {
	return a.withTokens(cmd.Context(), func(tokens auth.TeamTokens) error {
		found, err := tokens.List(cmd.Context(), a.tokenFilter(cmd, ""))
		if err != nil {
			return err
		}
		return a.show(tokenList{found}, func(w io.Writer) { writeTokens(w, found) })
	})
}

func (a *app) tokenRevokeCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "revoke [ID]",
		Short: "End tokens, at once and on every replica",
		Long: `End one token by its id, or all those of --user, of --org, or of both. Without --org, --user covers that name in
every organisation. Their previews and open requests end too. The user's sandboxes stay.`,
		Example: "  sandbox-mcp token revoke --user ann\n  sandbox-mcp token revoke k2m7qxd4wp3a",
		Args:    needs(0, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.withTokens(cmd.Context(), func(tokens auth.TeamTokens) error {
				revoked, err := tokens.Revoke(cmd.Context(), a.tokenFilter(cmd, optional(args)))
				if err != nil {
					return err
				}
				return a.show(tokenList{revoked}, func(w io.Writer) {
					writeLine(w, "Revoked %s:", text.Count(len(revoked), "token"))
					writeTokens(w, revoked)
				})
			})
		},
	}
}

func writeTokens(w io.Writer, tokens []auth.TeamToken) {
	rows := [][]string{{"ID", "USER", "ORG", "CREATED", "EXPIRES"}}
	for _, t := range tokens {
		rows = append(rows, []string{t.ID, t.User, t.Org, stamp(t.CreatedAt), stamp(t.ExpiresAt)})
	}
	writeTable(w, rows)
}
