package cli

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
)

func newWatchCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "watch",
		Short: "Print the sandbox's file events as they happen",
		Long: `Print each file that is created, changed or deleted in the sandbox, until Ctrl-C. .git and ignored files
are left out. With --json each event is one line.`,
		Example: "  sandbox-mcp watch",
		Args:    needs(0, 0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return runWatch(cmd.Context(), g) },
	}
}

func runWatch(ctx context.Context, g *globals) error {
	_, err := withApprovals(ctx, g, func(caller service.Caller, bar *progress) (struct{}, error) {
		announce := sync.OnceFunc(func() {
			bar.stop()
			g.note("Watching %s. Press Ctrl-C to stop.", g.sandbox)
		})
		return struct{}{}, g.service().Watch(ctx, caller, service.Target{}, func(events []service.Event) error {
			announce()
			for _, e := range events {
				err := g.show(e, func(w io.Writer) { writeLine(w, "%s  %-6s  %s", e.Time.Local().Format(time.TimeOnly), e.Type, e.Path) })
				if err != nil {
					return err
				}
			}
			return nil
		})
	})
	return err
}
