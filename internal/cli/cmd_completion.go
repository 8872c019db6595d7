package cli

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

// completionTimeout keeps an engine that is down from freezing the user's shell.
const completionTimeout = 2 * time.Second

func newCompletionCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "completion bash|zsh|fish",
		Short: "Print a script that completes commands, flags and names",
		Example: `  source <(sandbox-mcp completion bash)
  sandbox-mcp completion zsh > "${fpath[1]}/_sandbox-mcp"
  sandbox-mcp completion fish > ~/.config/fish/completions/sandbox-mcp.fish`,
		ValidArgs: []string{"bash", "zsh", "fish"},
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		RunE:      func(cmd *cobra.Command, args []string) error { return runCompletion(g, cmd.Root(), args[0]) },
	}
}

func runCompletion(g *globals, root *cobra.Command, shell string) error {
	switch shell {
	case "bash":
		return root.GenBashCompletionV2(g.stdout, true)
	case "zsh":
		return root.GenZshCompletion(g.stdout)
	default:
		return root.GenFishCompletion(g.stdout, true)
	}
}

// complete returns a function that offers the words that list finds. There is no place to report a
// failure, so after one it offers nothing.
func complete(g *globals, list func(context.Context, *globals) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, prefix string) ([]string, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Root().Context(), completionTimeout)
		defer cancel()
		words := list(ctx, g)
		_ = g.closeService(ctx, sandbox.Ending{})
		// Leave out any word that would need quotes: a model chooses labels, and completion scripts let the shell expand them.
		words = slices.DeleteFunc(words, func(word string) bool { return !strings.HasPrefix(word, prefix) || text.Quote(word) != word })
		return words, cobra.ShellCompDirectiveNoFileComp
	}
}

func sandboxNames(ctx context.Context, g *globals) (names []string) {
	list, _ := g.service().List(ctx, g.caller(), service.ListRequest{})
	for _, s := range list.Sandboxes {
		names = append(names, s.Name)
	}
	return names
}

func checkpointNames(ctx context.Context, g *globals) []string {
	names := []string{service.CheckpointPrevious, service.CheckpointBase}
	if !slices.Contains(sandboxNames(ctx, g), g.sandbox) {
		return names // asking for the history would make the sandbox
	}
	history, _ := g.service().History(ctx, g.caller(), service.HistoryRequest{})
	for _, c := range history.Checkpoints {
		names = append(names, cmp.Or(c.Label, c.ID))
	}
	return names
}

func approvalIDs(ctx context.Context, g *globals) (ids []string) {
	waiting, _ := g.service().Approvals(ctx, g.caller())
	for _, approval := range waiting {
		ids = append(ids, approval.ID)
	}
	return ids
}
