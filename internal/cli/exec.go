package cli

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

func (a *app) execCommand() *cobra.Command {
	var request service.StreamRequest
	var background bool
	cmd := &cobra.Command{
		Use:   "exec [flags] -- COMMAND...",
		Short: "Run a command in the sandbox",
		Long: `Run a command in the sandbox, with its input and output attached. One word is a shell line, and several
are a program and its arguments. The policy judges it like an agent's command.

The exit code is the command's, or 125 if it was refused or the sandbox failed.
Ctrl-C ends everything that it started.`,
		Example: `  sandbox-mcp exec -- go test ./...
  sandbox-mcp exec -- 'make 2>&1 | tail'
  sandbox-mcp exec --tty -- python3
  sandbox-mcp exec --background -- npm run dev`,
		Args:        commandWords,
		Annotations: map[string]string{passesExitCode: ""},
		RunE: func(cmd *cobra.Command, args []string) error {
			// Several words go through the shell too, quoted, so a missing program gives 127 as it does outside.
			request.Command = commandLine(args)
			if background {
				return a.startInBackground(cmd.Context(), request)
			}
			return a.runAttached(cmd.Context(), request)
		},
	}
	cmd.Flags().SetInterspersed(false)
	streamFlags(cmd, &request)
	cmd.Flags().Var(durationValue{&request.Timeout}, "timeout", "end the command after this long")
	cmd.Flags().BoolVarP(&request.TTY, "tty", "t", false, "give the command a terminal, which gets Ctrl-C like any other key")
	cmd.Flags().BoolVar(&background, "background", false, "print a process id and return; the command lasts as long as the sandbox runs")
	return cmd
}

func (a *app) shellCommand() *cobra.Command {
	var request service.StreamRequest
	cmd := &cobra.Command{
		Use:   "shell",
		Short: "Open a shell in the sandbox",
		Long:  "Open a shell in the sandbox. What it changed is checkpointed when it ends, and its exit code passes through.",
		Example: `  sandbox-mcp shell
  sandbox-mcp shell --sandbox try-2`,
		Args:        needs(0, 0),
		Annotations: map[string]string{passesExitCode: ""},
		RunE: func(cmd *cobra.Command, _ []string) error {
			request.TTY = isTerminal(a.stdin) && !a.json
			return a.runAttached(cmd.Context(), request)
		},
	}
	streamFlags(cmd, &request)
	return cmd
}

func streamFlags(cmd *cobra.Command, request *service.StreamRequest) {
	cmd.Flags().StringVar(&request.Cwd, "cwd", "", "the `folder` in the sandbox to start in (default: the current one)")
	cmd.Flags().VarP(pairsValue{to: &request.Env, inherit: true}, "env", "e", "set a variable; a bare NAME passes on yours (repeatable)")
}

// commandWords accepts a command. Without --, a global flag among its words could be meant for either
// program, and a wrong guess would run it in another sandbox.
func commandWords(cmd *cobra.Command, args []string) error {
	if cmd.ArgsLenAtDash() < 0 {
		for _, word := range args {
			flag, _, _ := strings.Cut(word, "=")
			if name, long := strings.CutPrefix(flag, "--"); long && cmd.Root().PersistentFlags().Lookup(name) != nil {
				return fmt.Errorf("%s stands among the command's words; put it before them, or put -- before the command", flag)
			}
		}
	}
	return needs(1, -1)(cmd, args)
}

// commandLine returns the shell line that a command's words stand for.
func commandLine(words []string) string {
	if len(words) == 1 {
		return words[0]
	}
	return text.Join(words)
}

// runAttached is a run of one command.
func (a *app) runAttached(ctx context.Context, request service.StreamRequest) error {
	return a.withRun(ctx, func(svc *service.Service) error {
		result, err := a.attach(ctx, svc, request)
		if err != nil {
			return err
		}
		return a.conclude(ctx, result, result)
	})
}

// conclude reports the end of an attached command, and returns its exit status. With --json it prints whole.
func (a *app) conclude(ctx context.Context, result service.ExecResult, whole any) error {
	if !a.json {
		a.remarks(result)
	} else if err := a.printJSON(whole); err != nil {
		return err
	}
	if signal := interruptedBy(ctx); signal != 0 {
		return exitStatus(exitSignal + int(signal))
	}
	return exitOf(result)
}

// attach runs a command to its end on the user's streams. With --json its output is in the result.
func (a *app) attach(ctx context.Context, svc *service.Service, request service.StreamRequest) (result service.ExecResult, err error) {
	request.Stdin = a.input()
	if !a.json {
		request.Stdout, request.Stderr = a.stdout, a.stderr
	}
	err = a.attempt(ctx, svc, func(caller service.Caller, bar *progress) error {
		request.Started = bar.stop
		defer a.lendTerminal(&request)()
		result, err = svc.Stream(ctx, caller, request)
		return err
	})
	return result, err
}

func (a *app) startInBackground(ctx context.Context, like service.StreamRequest) error {
	request := service.ExecRequest{
		Command: like.Command, Cwd: like.Cwd, Env: like.Env, TTY: like.TTY, TimeoutSeconds: like.Timeout.Seconds(), Background: true,
	}
	return perform(ctx, a, (*service.Service).Exec, request, func(w io.Writer, r service.ExecResult) { writeLine(w, "%s", r.Process) })
}

// remarks tells what a command's own output does not: why it ended, and what it was refused.
func (a *app) remarks(result service.ExecResult) {
	if result.TimedOut {
		a.note("%s: the command timed out, and was ended", program)
	}
	for _, limit := range result.Limits {
		a.note("%s: %s", program, limit)
	}
	for _, connection := range result.Refused {
		a.note("%s: %s", program, text.Line(connection.Reason))
	}
	a.notices(result)
}

// exitOf passes a command's exit code on. One that still runs has none.
func exitOf(result service.ExecResult) error {
	if result.ExitCode == nil || *result.ExitCode == 0 {
		return nil
	}
	return exitStatus(*result.ExitCode)
}
