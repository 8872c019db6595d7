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

func newProcessCommand(g *globals) *cobra.Command {
	list := func(cmd *cobra.Command, _ []string) error {
		return perform(cmd.Context(), g, (*service.Service).Process, service.ProcessRequest{Action: service.ProcessList}, writeProcesses)
	}
	cmd := &cobra.Command{
		Use:     "process",
		Aliases: []string{"ps"},
		Short:   "List and steer the sandbox's commands",
		Long: `List and steer the commands that run in the sandbox or whose output was kept, whoever started them.
A daemon is a process that has outlived its command, as after &, nohup or setsid. It can only be killed.`,
		Example: "  sandbox-mcp process\n  sandbox-mcp process output p1",
		Args:    needs(0, 0),
		RunE:    list,
	}
	cmd.AddCommand(
		&cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the commands", Example: "  sandbox-mcp process list", Args: needs(0, 0), RunE: list},
		newProcessOutputCommand(g), newProcessWaitCommand(g), newProcessInputCommand(g), newProcessKillCommand(g),
	)
	return cmd
}

func newProcessOutputCommand(g *globals) *cobra.Command {
	request := service.ProcessRequest{Action: service.ProcessOutput}
	cmd := &cobra.Command{
		Use:     "output ID",
		Short:   "Print a command's output so far",
		Long:    "Print a command's output so far: all of it, or one page with --limit or --json.",
		Example: "  sandbox-mcp process output p1 --pattern 'FAIL|panic'",
		Args:    needs(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return runProcessOutput(cmd.Context(), g, request, args[0])
		},
	}
	cmd.Flags().IntVar(&request.Offset, "offset", 0, "the first `line`, from 1")
	cmd.Flags().IntVar(&request.Limit, "limit", 0, "the most `lines` to print")
	cmd.Flags().StringVar(&request.Pattern, "pattern", "", "only lines that match this `regexp`")
	return cmd
}

func runProcessOutput(ctx context.Context, g *globals, request service.ProcessRequest, id string) error {
	request.Process = id
	for {
		page, err := call(ctx, g, (*service.Service).Process, request)
		if err != nil {
			return err
		}
		if err := showOutput(g, page); err != nil {
			return err
		}
		if page.NextOffset <= 0 || request.Limit != 0 || g.json {
			return nil
		}
		request.Offset = page.NextOffset
	}
}

type processWaitOptions struct {
	pattern string
	timeout time.Duration
}

func newProcessWaitCommand(g *globals) *cobra.Command {
	var opts processWaitOptions
	cmd := &cobra.Command{
		Use:   "wait ID",
		Short: "Wait for a command to end, or to print something",
		Long: `Wait for a command to end, and pass its exit code through. With --pattern, a line that matches ends
the wait too. If the time runs out first, the exit code is 124 and the command goes on.`,
		Example:     "  sandbox-mcp process wait p1 --pattern 'listening on' --timeout 30s",
		Args:        needs(1, 1),
		Annotations: map[string]string{passesExitCode: ""},
		RunE:        func(cmd *cobra.Command, args []string) error { return runProcessWait(cmd.Context(), g, opts, args[0]) },
	}
	cmd.Flags().StringVar(&opts.pattern, "pattern", "", "also stop at a line that matches this `regexp`")
	cmd.Flags().Var(durationValue{&opts.timeout}, "timeout", "stop waiting after this long")
	return cmd
}

func runProcessWait(ctx context.Context, g *globals, opts processWaitOptions, id string) error {
	request := service.ProcessRequest{Action: service.ProcessWait, Process: id, Pattern: opts.pattern}
	if opts.timeout > 0 {
		request.WaitSeconds = new(opts.timeout.Seconds())
	}
	for {
		state, err := call(ctx, g, (*service.Service).Process, request)
		if err != nil {
			return err
		}
		waiting := state.Running && !state.Matched
		if waiting && opts.timeout == 0 {
			continue
		}
		if err := showOutput(g, state); err != nil {
			return err
		}
		if waiting {
			return exitStatus(exitTimedOut)
		}
		return exitOf(state)
	}
}

func newProcessInputCommand(g *globals) *cobra.Command {
	request := service.ProcessRequest{Action: service.ProcessInput}
	cmd := &cobra.Command{
		Use:   "input ID [LINE]",
		Short: "Write to a command's standard input",
		Long:  "Write LINE and a newline to a command's standard input, or without LINE whatever is piped in.",
		Example: `  sandbox-mcp process input p1 'print(6 * 7)'
  sandbox-mcp process input p1 --close < answers.txt`,
		Args: cobra.RangeArgs(1, 2),
		RunE: func(cmd *cobra.Command, args []string) error { return runProcessInput(cmd.Context(), g, request, args) },
	}
	cmd.Flags().BoolVar(&request.CloseStdin, "close", false, "then end its input")
	return cmd
}

func runProcessInput(ctx context.Context, g *globals, request service.ProcessRequest, args []string) error {
	request.Process = args[0]
	if len(args) > 1 {
		request.Input = args[1] + "\n"
	} else if !isTerminal(g.stdin) {
		input, err := io.ReadAll(io.LimitReader(g.stdin, wire.MaxCommand+1))
		if err != nil {
			return err
		}
		if len(input) > wire.MaxCommand {
			return errs.LimitExceeded.Errorf("the input is over the limit of %s; send it in parts, or copy it in with cp", text.Size(wire.MaxCommand))
		}
		request.Input = string(input)
	}
	state, err := call(ctx, g, (*service.Service).Process, request)
	if err != nil {
		return err
	}
	return showOutput(g, state)
}

func newProcessKillCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:     "kill ID",
		Short:   "End a command or a daemon, and all its descendants",
		Example: "  sandbox-mcp process kill p1",
		Args:    needs(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			request := service.ProcessRequest{Action: service.ProcessKill, Process: args[0]}
			return perform(cmd.Context(), g, (*service.Service).Process, request, func(w io.Writer, _ service.ExecResult) {
				writeLine(w, "Ended %s.", args[0])
			})
		},
	}
}

// showOutput prints a command's stored output. An agent may have written it, so on a terminal its control
// characters are made visible.
func showOutput(g *globals, result service.ExecResult) error {
	if g.json {
		return g.printJSON(result)
	}
	defer explainResult(g, result)
	if err := writeUntrusted(g.stdout, result.Stdout); err != nil {
		return err
	}
	return writeUntrusted(g.stderr, result.Stderr)
}

func writeProcesses(w io.Writer, result service.ExecResult) {
	rows := [][]string{{"ID", "STATE", "STARTED", "TIME", "OUTPUT", "COMMAND"}}
	for _, p := range result.Processes {
		state, output := "running", text.Size(p.OutputBytes)
		switch {
		case p.Daemon:
			state, output = "daemon", ""
		case p.TimedOut:
			state = "timed out"
		case p.ExitCode != nil:
			state = fmt.Sprintf("exit %d", *p.ExitCode)
		}
		took := (time.Duration(p.DurationMS) * time.Millisecond).Round(time.Second)
		rows = append(rows, []string{p.Process, state, stamp(p.StartedAt), took.String(), output, text.Shorten(p.Command, commandColumn)})
	}
	writeTable(w, rows)
}
