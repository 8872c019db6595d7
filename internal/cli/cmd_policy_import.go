package cli

import (
	"context"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/cli/policyimport"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/text"
)

type importOptions struct {
	write     bool
	systemDir string
}

type importResult struct {
	policyimport.Result
	Written string `json:"written,omitempty"` // the file that --write changed
}

func newPolicyImportCommand(g *globals) *cobra.Command {
	var opts importOptions
	cmd := &cobra.Command{
		Use:   "import " + strings.Join(policyimport.Clients(), "|"),
		Short: "Print a client's rules as ours, or add them to your configuration",
		Long: `Print the permission rules of Claude Code or Codex as ours, and name each rule that is skipped. No rule becomes
looser. This project's rules stay with this project, and a file that came with its repository can only deny or ask.`,
		Example:   "  sandbox-mcp policy import claude\n  sandbox-mcp policy import codex --write",
		ValidArgs: policyimport.Clients(),
		Args:      needs(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return runPolicyImport(cmd.Context(), g, opts, strings.ToLower(args[0]))
		},
	}
	cmd.Flags().BoolVar(&opts.write, "write", false, "add the rules to your own configuration")
	cmd.Flags().StringVar(&opts.systemDir, "system-dir", "", "the `folder` of the client's settings for the whole machine, if it is not the usual one")
	return cmd
}

func runPolicyImport(ctx context.Context, g *globals, opts importOptions, client string) error {
	places, err := config.Locate(g.flags)
	if err != nil {
		return err
	}
	loaded, err := config.Load(places)
	if err != nil {
		return err
	}
	var result importResult
	if result.Result, err = policyimport.Read(ctx, loaded, client, opts.systemDir); err != nil {
		return err
	}
	rules := loaded.FormatRules(result.User, result.Project)
	outcome := "Nothing was written. To add these rules to " + places.UserFile + ", run this again with --write."
	switch {
	case len(result.Files) == 0:
		outcome = "Found no file with rules of " + client + ", so there is nothing to import."
	case rules == "":
		outcome = "There is no rule to import in " + strings.Join(result.Files, ", ") + "."
	case opts.write:
		path, changed, err := loaded.AddRules(result.User, result.Project)
		if err != nil {
			return err
		}
		outcome = path + " has all of these rules already."
		if changed {
			result.Written, outcome = path, "Added these rules to "+path+"."
		}
	}
	if err := g.show(result, func(w io.Writer) { writeImport(w, rules, result.Result) }); err != nil || g.json {
		return err
	}
	g.note("%s", outcome)
	if rules != "" {
		noteDefault(g, loaded, result.Result)
	}
	if result.Written != "" {
		warnAfterImport(g, places)
	}
	return nil
}

// writeImport prints YAML, in which the skipped rules are comments.
func writeImport(w io.Writer, rules string, result policyimport.Result) {
	const maxRuleWidth = 120
	writeIndented(w, "", rules)
	file := ""
	for _, skipped := range result.Skipped {
		if skipped.File != file {
			file = skipped.File
			writeLine(w, "# Skipped in %s:", file)
		}
		writeLine(w, "#   %-5s  %s  (%s)", skipped.Decision, text.Shorten(skipped.Rule, maxRuleWidth), skipped.Reason)
	}
}

// noteDefault says what becomes of the commands that no rule matches, since the clients ask about those.
func noteDefault(g *globals, loaded *config.Loaded, result policyimport.Result) {
	fallback := loaded.Spec.Rules.Default
	g.note("The default stays as it is: %s, for a command that no rule matches.", fallback)
	user, project := result.User.Commands, result.Project.Commands
	if fallback == policy.Allow && len(user.Ask)+len(user.Deny)+len(project.Ask)+len(project.Deny) > 0 {
		g.note("A command that these rules cannot check, such as `$CMD x` or `cat x | sh`, asks.")
	}
}

// warnAfterImport shows what the configuration has to say about itself with the new rules.
func warnAfterImport(g *globals, places config.Places) {
	loaded, err := config.Load(places)
	if err != nil {
		// Stricter rules can make a project's untrusted file need trust.
		g.note("%s: warning: %s", program, err)
		return
	}
	for _, warning := range loaded.Warnings {
		g.note("%s: warning: %s", program, warning)
	}
}
