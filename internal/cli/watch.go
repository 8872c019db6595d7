package cli

import (
	"io"
	"time"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
)

func (a *app) watchCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "watch",
		Short: "Print the sandbox's file events as they happen",
		Long: `Print each file that is created, changed or deleted in the sandbox, until Ctrl-C. .git and ignored files
are left out. With --json each event is one line.`,
		Example: "  sandbox-mcp watch",
		Args:    needs(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx := cmd.Context()
			return a.withService(ctx, func(svc *service.Service) error {
				return a.attempt(ctx, svc, func(caller service.Caller, bar *progress) error {
					begun := false
					return svc.Watch(ctx, caller, service.Target{}, func(events []service.Event) error {
						if !begun {
							begun = true
							bar.stop()
							a.note("Watching %s. Press Ctrl-C to stop.", a.sandbox)
						}
						return a.showEvents(events)
					})
				})
			})
		},
	}
}

func (a *app) showEvents(events []service.Event) error {
	for _, e := range events {
		err := a.show(e, func(w io.Writer) { writeLine(w, "%s  %-6s  %s", e.Time.Local().Format(time.TimeOnly), e.Type, e.Path) })
		if err != nil {
			return err
		}
	}
	return nil
}
