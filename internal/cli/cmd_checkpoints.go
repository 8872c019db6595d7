package cli

import (
	"cmp"
	"context"
	"io"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
)

func newSnapshotCommand(g *globals) *cobra.Command {
	var request service.SnapshotRequest
	cmd := &cobra.Command{
		Use:   "snapshot [LABEL]",
		Short: "Add a named checkpoint",
		Long:  "Add a named checkpoint and print its id. A label that is used twice means the newer one.",
		Example: `  sandbox-mcp snapshot green
  sandbox-mcp snapshot release --note 'all tests pass' --artifact coverage.html`,
		Args: needs(0, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Label = cmp.Or(optional(args), request.Label)
			return perform(cmd.Context(), g, (*service.Service).Snapshot, request, func(w io.Writer, r service.SnapshotResult) {
				writeLine(w, "%s", r.Checkpoint)
			})
		},
	}
	cmd.Flags().StringVar(&request.Label, "label", "", "the same as `LABEL`")
	cmd.Flags().StringVar(&request.Note, "note", "", "`text` to keep with it")
	cmd.Flags().StringArrayVar(&request.Artifacts, "artifact", nil, "a `file` of the sandbox to attach (repeatable)")
	return cmd
}

func newRestoreCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "restore CHECKPOINT",
		Short: "Make the sandbox's files equal to a checkpoint",
		Long: `Make the sandbox's files equal to a checkpoint: an id, a label, previous or base. The present state is
saved first, so a restore can itself be undone. The project is not touched.`,
		Example:           "  sandbox-mcp restore green\n  sandbox-mcp restore previous",
		Args:              needs(1, 1),
		ValidArgsFunction: complete(g, checkpointNames),
		RunE:              func(cmd *cobra.Command, args []string) error { return runRestore(cmd.Context(), g, args[0]) },
	}
}

func runRestore(ctx context.Context, g *globals, checkpoint string) error {
	request := service.RestoreRequest{Checkpoint: checkpoint}
	return perform(ctx, g, (*service.Service).Restore, request, func(w io.Writer, r service.RestoreResult) {
		writeChanges(w, r.Changes)
		writeLine(w, "Restored %s. To go back, restore %s.", checkpoint, r.Undo)
	})
}

func newHistoryCommand(g *globals) *cobra.Command {
	var request service.HistoryRequest
	cmd := &cobra.Command{
		Use:     "history",
		Aliases: []string{"log"},
		Short:   "List the sandbox's checkpoints, newest first",
		Example: "  sandbox-mcp history --limit 5",
		Args:    needs(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			return perform(cmd.Context(), g, (*service.Service).History, request, writeHistory)
		},
	}
	cmd.Flags().IntVarP(&request.Limit, "limit", "n", service.DefaultHistory, "how many to list")
	return cmd
}

func writeHistory(w io.Writer, result service.HistoryResult) {
	rows := [][]string{{"ID", "TIME", "REASON", "LABEL", "SUMMARY"}}
	for _, c := range result.Checkpoints {
		rows = append(rows, []string{c.ID, stamp(c.CreatedAt), c.Reason, c.Label, c.Summary})
		if c.Note != "" {
			rows = append(rows, []string{"", "", "", "", "note: " + c.Note})
		}
		for _, artifact := range c.Artifacts {
			rows = append(rows, []string{"", "", "", "", "artifact: " + artifact.Name})
		}
	}
	writeTable(w, rows)
	if result.Truncated {
		writeLine(w, "There are older ones; raise --limit to see them.")
	}
}
