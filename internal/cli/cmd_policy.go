package cli

import (
	"context"
	"io"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service"
)

func newPolicyCommand(g *globals) *cobra.Command {
	check := &cobra.Command{
		Use:   "check [flags] -- COMMAND...",
		Short: "Explain the decision on a command, and run nothing",
		Long: `Explain what the policy decides for a command and for each of its parts. One word is a shell line, and
several are a program and its arguments. The exit code is 0 whatever the decision.`,
		Example: "  sandbox-mcp policy check -- 'go test ./... && git push'",
		Args:    commandWords,
		RunE: func(cmd *cobra.Command, args []string) error {
			return runPolicyCheck(cmd.Context(), g, commandLine(args))
		},
	}
	check.Flags().SetInterspersed(false)
	cmd := &cobra.Command{
		Use:     "policy",
		Short:   "Ask what the policy would decide, or import a client's rules",
		Example: check.Example,
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(check, newPolicyImportCommand(g))
	return cmd
}

func runPolicyCheck(ctx context.Context, g *globals, line string) error {
	// A warning about a rule that cannot do what it says may explain the decision.
	loaded, err := g.service().Config(g.caller())
	if err != nil {
		return err
	}
	for _, warning := range loaded.Warnings {
		g.note("%s: warning: %s", program, warning)
	}
	return perform(ctx, g, (*service.Service).CheckCommand, line, func(w io.Writer, v policy.Verdict) {
		writeLine(w, "%s", v.Decision)
		if v.Command != "" && v.Command != line {
			writeLine(w, "  runs as: %s", v.Command)
		}
		writeParts(w, v.Parts)
	})
}

func writeParts(w io.Writer, parts []policy.Part) {
	for _, part := range parts {
		writeLine(w, "  %-5s  %s  (%s)", part.Decision, part.Text, part.Reason)
	}
}
