package cli

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// commandColumn is how much of a command a table shows.
const commandColumn = 80

func (a *app) processCommand() *cobra.Command {
	list := func(cmd *cobra.Command, _ []string) error {
		return perform(cmd.Context(), a, (*service.Service).Process, service.ProcessRequest{Action: service.ProcessList}, writeProcesses)
	}
	cmd := &cobra.Command{
		Use:     "process",
		Aliases: []string{"ps"},
		Short:   "List and steer the sandbox's commands",
		Long:    "List and steer the commands that run in the sandbox or whose output was kept, whoever started them.",
		Example: "  sandbox-mcp process\n  sandbox-mcp process output p1",
		Args:    needs(0, 0),
		RunE:    list,
	}
	cmd.AddCommand(
		&cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the commands", Example: "  sandbox-mcp process list", Args: needs(0, 0), RunE: list},
		a.processOutputCommand(), a.processWaitCommand(), a.processInputCommand(), a.processKillCommand(),
	)
	return cmd
}

func (a *app) processOutputCommand() *cobra.Command {
	request := service.ProcessRequest{Action: service.ProcessOutput}
	cmd := &cobra.Command{
		Use:     "output ID",
		Short:   "Print a command's output so far",
		Long:    "Print a command's output so far: all of it, or one page with --limit or --json.",
		Example: "  sandbox-mcp process output p1 --pattern 'FAIL|panic'",
		Args:    needs(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Process = args[0]
			return a.repeatProcess(cmd.Context(), &request, func(page service.ExecResult) (bool, error) {
				request.Offset = page.NextOffset
				return page.NextOffset > 0 && request.Limit == 0 && !a.json, a.showOutput(page)
			})
		},
	}
	cmd.Flags().IntVar(&request.Offset, "offset", 0, "the first `line`, from 1")
	cmd.Flags().IntVar(&request.Limit, "limit", 0, "the most `lines` to print")
	cmd.Flags().StringVar(&request.Pattern, "pattern", "", "only lines that match this `regexp`")
	return cmd
}

func (a *app) processWaitCommand() *cobra.Command {
	request := service.ProcessRequest{Action: service.ProcessWait}
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "wait ID",
		Short: "Wait for a command to end, or to print something",
		Long: `Wait for a command to end, and pass its exit code through. With --pattern, a line that matches ends
the wait too. If the time runs out first, the exit code is 124 and the command goes on.`,
		Example:     "  sandbox-mcp process wait p1 --pattern 'listening on' --timeout 30s",
		Args:        needs(1, 1),
		Annotations: map[string]string{passesExitCode: ""},
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Process = args[0]
			if timeout > 0 {
				request.WaitSeconds = new(timeout.Seconds())
			}
			return a.repeatProcess(cmd.Context(), &request, func(state service.ExecResult) (bool, error) {
				waiting := state.Running && !state.Matched
				if waiting && timeout == 0 {
					return true, nil
				}
				if err := a.showOutput(state); err != nil {
					return false, err
				}
				if waiting {
					return false, exitStatus(exitTimedOut)
				}
				return false, exitOf(state)
			})
		},
	}
	cmd.Flags().StringVar(&request.Pattern, "pattern", "", "also stop at a line that matches this `regexp`")
	cmd.Flags().Var(durationValue{&timeout}, "timeout", "stop waiting after this long")
	return cmd
}

func (a *app) processInputCommand() *cobra.Command {
	request := service.ProcessRequest{Action: service.ProcessInput}
	cmd := &cobra.Command{
		Use:   "input ID [LINE]",
		Short: "Write to a command's standard input",
		Long:  "Write LINE and a newline to a command's standard input, or without LINE whatever is piped in.",
		Example: `  sandbox-mcp process input p1 'print(6 * 7)'
  sandbox-mcp process input p1 --close < answers.txt`,
		Args: cobra.RangeArgs(1, 2),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			request.Process = args[0]
			if len(args) > 1 {
				request.Input = args[1] + "\n"
			} else if request.Input, err = a.pipedInput(); err != nil {
				return err
			}
			return a.repeatProcess(cmd.Context(), &request, func(state service.ExecResult) (bool, error) { return false, a.showOutput(state) })
		},
	}
	cmd.Flags().BoolVar(&request.CloseStdin, "close", false, "then end its input")
	return cmd
}

func (a *app) processKillCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "kill ID",
		Short:   "End a command and all its descendants",
		Example: "  sandbox-mcp process kill p1",
		Args:    needs(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			request := service.ProcessRequest{Action: service.ProcessKill, Process: args[0]}
			return perform(cmd.Context(), a, (*service.Service).Process, request, func(w io.Writer, _ service.ExecResult) {
				writeLine(w, "Ended %s.", args[0])
			})
		},
	}
}

// repeatProcess sends request, which each may change, until each wants no more.
func (a *app) repeatProcess(ctx context.Context, request *service.ProcessRequest, each func(service.ExecResult) (more bool, err error)) error {
	return a.withService(ctx, func(svc *service.Service) error {
		for {
			result, err := call(ctx, a, svc, (*service.Service).Process, *request)
			if err != nil {
				return err
			}
			if more, err := each(result); err != nil || !more {
				return err
			}
		}
	})
}

func (a *app) pipedInput() (string, error) {
	if isTerminal(a.stdin) {
		return "", nil
	}
	input, err := io.ReadAll(io.LimitReader(a.stdin, wire.MaxCommand+1))
	if len(input) > wire.MaxCommand {
		return "", errs.LimitExceeded.Errorf("the input is over the limit of %s; send it in parts, or copy it in with cp", text.Size(wire.MaxCommand))
	}
	return string(input), err
}

// showOutput prints kept output. It may be an agent's, so a terminal gets it as text.
func (a *app) showOutput(result service.ExecResult) error {
	if a.json {
		return a.printJSON(result)
	}
	defer a.remarks(result)
	if err := writeUntrusted(a.stdout, result.Stdout); err != nil {
		return err
	}
	return writeUntrusted(a.stderr, result.Stderr)
}

func writeProcesses(w io.Writer, result service.ExecResult) {
	rows := [][]string{{"ID", "STATE", "STARTED", "TIME", "OUTPUT", "COMMAND"}}
	for _, p := range result.Processes {
		state := "running"
		switch {
		case p.TimedOut:
			state = "timed out"
		case p.ExitCode != nil:
			state = fmt.Sprintf("exit %d", *p.ExitCode)
		}
		took := (time.Duration(p.DurationMS) * time.Millisecond).Round(time.Second)
		rows = append(rows, []string{p.Process, state, stamp(p.StartedAt), took.String(), text.Size(p.OutputBytes), text.Shorten(p.Command, commandColumn)})
	}
	writeTable(w, rows)
}
