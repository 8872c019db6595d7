package cli

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

// completionTimeout keeps an engine that is down from freezing the user's shell.
const completionTimeout = 2 * time.Second

func (a *app) completionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "completion bash|zsh|fish",
		Short: "Print a script that completes commands, flags and names",
		Example: `  source <(sandbox-mcp completion bash)
  sandbox-mcp completion zsh > "${fpath[1]}/_sandbox-mcp"
  sandbox-mcp completion fish > ~/.config/fish/completions/sandbox-mcp.fish`,
		ValidArgs: []string{"bash", "zsh", "fish"},
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		RunE: func(cmd *cobra.Command, args []string) error {
			switch args[0] {
			case "bash":
				return cmd.Root().GenBashCompletionV2(a.stdout, true)
			case "zsh":
				return cmd.Root().GenZshCompletion(a.stdout)
			default:
				return cmd.Root().GenFishCompletion(a.stdout, true)
			}
		},
	}
}

func (a *app) completeSandboxes(cmd *cobra.Command, _ []string, prefix string) ([]string, cobra.ShellCompDirective) {
	return a.complete(cmd, prefix, a.sandboxNames)
}

func (a *app) completeCheckpoints(cmd *cobra.Command, _ []string, prefix string) ([]string, cobra.ShellCompDirective) {
	return a.complete(cmd, prefix, func(ctx context.Context, svc *service.Service) []string {
		words := []string{service.CheckpointPrevious, service.CheckpointBase}
		if !slices.Contains(a.sandboxNames(ctx, svc), a.sandbox) {
			return words // a key press must not make a sandbox
		}
		history, _ := svc.History(ctx, a.caller(), service.HistoryRequest{})
		for _, c := range history.Checkpoints {
			words = append(words, cmp.Or(c.Label, c.ID))
		}
		return words
	})
}

func (a *app) completeApprovals(cmd *cobra.Command, _ []string, prefix string) ([]string, cobra.ShellCompDirective) {
	return a.complete(cmd, prefix, func(ctx context.Context, svc *service.Service) (ids []string) {
		waiting, _ := svc.Approvals(ctx, a.caller())
		for _, approval := range waiting {
			ids = append(ids, approval.ID)
		}
		return ids
	})
}

func (a *app) sandboxNames(ctx context.Context, svc *service.Service) (names []string) {
	list, _ := svc.List(ctx, a.caller(), service.ListRequest{})
	for _, s := range list.Sandboxes {
		names = append(names, s.Name)
	}
	return names
}

// complete offers the words that list finds. There is no place to report a failure, so one offers nothing.
func (a *app) complete(cmd *cobra.Command, prefix string, list func(context.Context, *service.Service) []string) (words []string, _ cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(cmd.Root().Context(), completionTimeout)
	defer cancel()
	_ = a.withService(ctx, func(svc *service.Service) error {
		words = list(ctx, svc)
		return nil
	})
	// A model chooses labels, and completion scripts hand words to the shell's own expansion.
	words = slices.DeleteFunc(words, func(word string) bool { return !strings.HasPrefix(word, prefix) || text.Quote(word) != word })
	return words, cobra.ShellCompDirectiveNoFileComp
}
