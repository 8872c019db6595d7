package cli

import (
	"context"
	"io"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service"
)

func (a *app) policyCommand() *cobra.Command {
	check := &cobra.Command{
		Use:   "check [flags] -- COMMAND...",
		Short: "Explain the decision on a command, and run nothing",
		Long: `Explain what the policy decides for a command and for each of its parts. One word is a shell line, and
several are a program and its arguments. The exit code is 0 whatever the decision.`,
		Example: "  sandbox-mcp policy check -- 'go test ./... && git push'",
		Args:    commandWords,
		RunE: func(cmd *cobra.Command, args []string) error {
			line := commandLine(args)
			return perform(cmd.Context(), a, a.checkCommand, line, func(w io.Writer, v policy.Verdict) {
				writeLine(w, "%s", v.Decision)
				if v.Command != "" && v.Command != line {
					writeLine(w, "  runs as: %s", v.Command)
				}
				writeParts(w, v.Parts)
			})
		},
	}
	check.Flags().SetInterspersed(false)
	cmd := &cobra.Command{
		Use:     "policy",
		Short:   "Ask what the policy would decide",
		Example: check.Example,
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(check)
	return cmd
}

// checkCommand also warns of rules that cannot do what they say, which may explain the decision.
func (a *app) checkCommand(svc *service.Service, ctx context.Context, caller service.Caller, line string) (policy.Verdict, error) { //nolint:revive // The shape of a method expression.
	loaded, err := svc.Config(caller)
	if err != nil {
		return policy.Verdict{}, err
	}
	for _, warning := range loaded.Warnings {
		a.note("%s: warning: %s", program, warning)
	}
	return svc.CheckCommand(ctx, caller, line)
}

func writeParts(w io.Writer, parts []policy.Part) {
	for _, part := range parts {
		writeLine(w, "  %-5s  %s  (%s)", part.Decision, part.Text, part.Reason)
	}
}
