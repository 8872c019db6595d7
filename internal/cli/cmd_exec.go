package cli

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

type execOptions struct {
	service.StreamRequest
	background bool
}

func newExecCommand(g *globals) *cobra.Command {
	var opts execOptions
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
		RunE:        func(cmd *cobra.Command, args []string) error { return runExec(cmd.Context(), g, opts, args) },
	}
	cmd.Flags().SetInterspersed(false)
	streamFlags(cmd, &opts.StreamRequest)
	cmd.Flags().Var(durationValue{&opts.Timeout}, "timeout", "end the command after this long")
	cmd.Flags().BoolVarP(&opts.TTY, "tty", "t", false, "give the command a terminal, which gets Ctrl-C like any other key")
	cmd.Flags().BoolVar(&opts.background, "background", false, "print a process id and return; the command lasts as long as the sandbox runs")
	return cmd
}

func runExec(ctx context.Context, g *globals, opts execOptions, words []string) error {
	// Several words go through the shell too, quoted, so a missing program gives 127 as it does outside.
	opts.Command = commandLine(words)
	if !opts.background {
		return runAttached(ctx, g, opts.StreamRequest)
	}
	request := service.ExecRequest{
		Command: opts.Command, Cwd: opts.Cwd, Env: opts.Env, TTY: opts.TTY, TimeoutSeconds: opts.Timeout.Seconds(), Background: true,
	}
	return perform(ctx, g, (*service.Service).Exec, request, func(w io.Writer, r service.ExecResult) { writeLine(w, "%s", r.Process) })
}

func newShellCommand(g *globals) *cobra.Command {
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
			request.TTY = isTerminal(g.stdin) && !g.json
			return runAttached(cmd.Context(), g, request)
		},
	}
	streamFlags(cmd, &request)
	return cmd
}

func streamFlags(cmd *cobra.Command, request *service.StreamRequest) {
	cmd.Flags().StringVar(&request.Cwd, "cwd", "", "the `folder` in the sandbox to start in (default: the current one)")
	cmd.Flags().VarP(pairsValue{to: &request.Env, inherit: true}, "env", "e", "set a variable; a bare NAME passes on yours (repeatable)")
}

// commandWords checks the arguments that make up a command. Without --, a global flag among its words could be meant for either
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

// runAttached runs one command to its end on the user's streams. With --json its output is in the result.
func runAttached(ctx context.Context, g *globals, request service.StreamRequest) error {
	request.Stdin = g.input()
	if !g.json {
		request.Stdout, request.Stderr = g.stdout, g.stderr
	}
	return asRun(ctx, g, func() error {
		result, err := withApprovals(ctx, g, func(caller service.Caller, bar *progress) (service.ExecResult, error) {
			request.Started = bar.stop
			defer g.lendTerminal(&request)()
			return g.service().Stream(ctx, caller, request)
		})
		if err != nil {
			return err
		}
		return reportAttached(ctx, g, result, result)
	})
}

// reportAttached reports the end of an attached command, and returns its exit status. With --json it prints asJSON.
func reportAttached(ctx context.Context, g *globals, result service.ExecResult, asJSON any) error {
	if !g.json {
		explainResult(g, result)
	} else if err := g.printJSON(asJSON); err != nil {
		return err
	}
	if signal := interruptedBy(ctx); signal != 0 {
		return exitStatus(exitSignal + int(signal))
	}
	return exitOf(result)
}

// explainResult tells the user what a command's own output does not: why it ended, and what it was refused.
func explainResult(g *globals, result service.ExecResult) {
	if result.TimedOut {
		g.note("%s: the command timed out, and was ended", program)
	}
	for _, limit := range result.Limits {
		g.note("%s: %s", program, limit)
	}
	for _, connection := range result.Refused {
		reason := connection.Reason
		if connection.Approval != "" && connection.Host != "" { // A push, for one, has no host.
			reason = fmt.Sprintf("The connection to %s needs your approval. Run `%s approve %s`, and then try again.",
				policy.HostPort(connection.Host, connection.Port), program, connection.Approval)
		}
		g.note("%s: %s", program, text.Line(reason))
	}
	g.notices(result)
}

// exitOf passes a command's exit code on. One that still runs has none.
func exitOf(result service.ExecResult) error {
	if result.ExitCode == nil || *result.ExitCode == 0 {
		return nil
	}
	return exitStatus(*result.ExitCode)
}
