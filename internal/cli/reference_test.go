package cli

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/syntax"
)

var update = flag.Bool("update", false, "rewrite the golden file and docs/reference/commands.md")

const (
	referencePage = "../../docs/reference/commands.md"
	generatedMark = "<!-- The rest is generated: go test ./internal/cli -run Reference -update -->\n"
)

func newRoot() *cobra.Command { return newRootCommand(newGlobals()) }

// below returns a command and all that are under it.
func below(cmd *cobra.Command) []*cobra.Command {
	all := []*cobra.Command{cmd}
	for _, child := range cmd.Commands() {
		all = append(all, below(child)...)
	}
	return all
}

func golden(t *testing.T, path, want string) {
	t.Helper()
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(want), 0o644))
	}
	got, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, want, string(got), "if this is meant, run: go test ./internal/cli -run Reference -update")
}

func usageOf(cmd *cobra.Command) string { return strings.Replace(cmd.UseLine(), " [flags]", "", 1) }

// spellFlag gives a flag as it is typed, and its description.
func spellFlag(f *pflag.Flag) (spelled, usage string) {
	value, usage := pflag.UnquoteUsage(f)
	spelled = strings.TrimSpace("--" + f.Name + " " + value)
	if f.Shorthand != "" {
		spelled = "-" + f.Shorthand + ", " + spelled
	}
	return spelled, usage
}

func defaultOf(f *pflag.Flag) string {
	if slices.Contains([]string{"", "0", "0s", "false", "[]"}, f.DefValue) {
		return ""
	}
	return " (default: " + f.DefValue + ")"
}

// Scripts rely on these, so a change must be a deliberate one.
func TestReferenceOfFlags(t *testing.T) {
	var list strings.Builder
	for _, cmd := range below(newRoot()) {
		fmt.Fprintln(&list, usageOf(cmd))
		for _, alias := range cmd.Aliases {
			fmt.Fprintln(&list, "\talias", alias)
		}
		cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
			spelled, _ := spellFlag(f)
			fmt.Fprintln(&list, "\t"+spelled+defaultOf(f))
		})
	}
	golden(t, "testdata/commands.golden", list.String())
}

func TestReferencePage(t *testing.T) {
	old, err := os.ReadFile(referencePage)
	require.NoError(t, err)
	written, _, found := strings.Cut(string(old), generatedMark)
	require.True(t, found)

	var page strings.Builder
	page.WriteString(written + generatedMark + "\n## Global flags\n\nThey go before or after the command's name.\n")
	page.WriteString(flagTable(newRoot()))
	for _, g := range commandGroups(newGlobals()) {
		fmt.Fprintf(&page, "\n## %s\n", g.title)
		(&cobra.Command{Use: program}).AddCommand(g.commands...)
		for _, top := range g.commands {
			for _, cmd := range below(top) {
				page.WriteString(section(cmd))
			}
		}
	}
	golden(t, referencePage, page.String())
}

func section(cmd *cobra.Command) string {
	about := cmd.Long
	if about == "" {
		about = cmd.Short + "."
	}
	if len(cmd.Aliases) > 0 {
		about += " Also: `" + strings.Join(cmd.Aliases, "`, `") + "`."
	}
	examples := strings.ReplaceAll("\n"+cmd.Example, "\n  ", "\n")
	name := strings.TrimPrefix(cmd.CommandPath(), program+" ")
	return fmt.Sprintf("\n### %s\n\n`%s`\n\n%s\n%s\n```sh%s\n```\n", name, usageOf(cmd), about, flagTable(cmd), examples)
}

func flagTable(cmd *cobra.Command) string {
	rows := ""
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		spelled, usage := spellFlag(f)
		rows += fmt.Sprintf("| `%s` | %s |\n", strings.ReplaceAll(spelled, "|", `\|`), usage+defaultOf(f))
	})
	if rows == "" {
		return ""
	}
	return "\n| Flag | Meaning |\n|---|---|\n" + rows
}

func TestEveryCommandHasAnExampleThatParses(t *testing.T) {
	for _, cmd := range below(newRoot()) {
		script, err := syntax.NewParser().Parse(strings.NewReader(cmd.Example), cmd.CommandPath())
		require.NoError(t, err)
		calls := 0
		syntax.Walk(script, func(node syntax.Node) bool {
			if call, ok := node.(*syntax.CallExpr); ok && len(call.Args) > 0 && call.Args[0].Lit() == program {
				calls++
				words, err := expand.Fields(nil, call.Args[1:]...)
				require.NoError(t, err, cmd.Example)
				require.NoError(t, checkUsage(words), cmd.Example)
			}
			return true
		})
		assert.Positive(t, calls, "%s has no example", cmd.CommandPath())
	}
}

func checkUsage(words []string) error {
	cmd, rest, err := newRoot().Find(words)
	if err != nil {
		return err
	}
	if err := cmd.ParseFlags(rest); err != nil {
		return err
	}
	return cmd.ValidateArgs(cmd.Flags().Args())
}
