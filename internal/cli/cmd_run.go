package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/harness"
	"sandbox-mcp/internal/support/text"
)

const defaultApprovalWait, maxApprovalWait = 5 * time.Minute, time.Hour

func newRunCommand(g *globals) *cobra.Command {
	request := service.HarnessRequest{ApprovalWait: defaultApprovalWait}
	cmd := &cobra.Command{
		Use:   "run " + strings.Join(harness.Names(), "|") + " [-- ARG...]",
		Short: "Run a coding agent inside the sandbox",
		Long: `Run a coding agent inside the sandbox, with your instructions and skills, the host tools and the policy.
It reaches its model with ANTHROPIC_API_KEY or OPENAI_API_KEY, which stays outside the sandbox. The words
after -- are the agent's own. Without --sandbox it takes the first of default, default-2, ... that no
other agent is using.

When it ends, so does everything that it started, and what changed is listed. The exit code is the
agent's, or 125 if it could not be run. Ctrl-C ends a headless agent after a checkpoint; an interactive
one gets it like any other key.`,
		Example: `  sandbox-mcp run claude
  sandbox-mcp run claude -- -p 'Fix the failing test'
  sandbox-mcp run codex --timeout 30m -- exec 'Fix the failing test'`,
		ValidArgs:   harness.Names(),
		Annotations: map[string]string{passesExitCode: ""},
		Args: func(cmd *cobra.Command, args []string) (err error) {
			switch {
			case len(args) == 0 || cmd.ArgsLenAtDash() == 0:
				return fmt.Errorf("name a harness: %s", strings.Join(harness.Names(), ", "))
			case len(args) > 1 && cmd.ArgsLenAtDash() != 1:
				return fmt.Errorf("put -- between %s and its own arguments", args[0])
			case request.ApprovalWait > maxApprovalWait:
				return errors.New("--approval-wait is at most 1h, after which an approval expires")
			}
			request.Argv = args[1:]
			request.Harness, err = harness.Find(args[0])
			return err
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			return asRun(cmd.Context(), g, func() error { return runHarness(cmd.Context(), g, request) })
		},
	}
	streamFlags(cmd, &request.StreamRequest)
	cmd.Flags().Var(durationValue{&request.Timeout}, "timeout", "end the agent after this long")
	cmd.Flags().Var(durationValue{&request.ApprovalWait}, "approval-wait", "how long the agent waits for you to approve an action")
	return cmd
}

func runHarness(ctx context.Context, g *globals, request service.HarnessRequest) error {
	// Unless a sandbox was named, the agent gets one of its own, as with a stdio server.
	holder := g.caller()
	holder.Holds, holder.Sandbox = true, g.namedSandbox()
	name, err := g.service().TakeSandbox(ctx, holder)
	if err != nil {
		return err
	}
	if name != g.sandbox {
		g.note("%s: another agent is using the sandbox %s, so this one works in %s.", program, g.sandbox, name)
	}
	g.sandbox = name

	request.TTY = isTerminal(g.stdin) && isTerminal(g.stdout) && !g.json && !request.Harness.Headless(request.Argv)
	// A headless harness reads its input to the end before it starts, and a terminal's input never ends.
	if request.TTY || !isTerminal(g.stdin) {
		request.Stdin = g.input()
	}
	if !g.json {
		request.Stdout, request.Stderr = g.stdout, g.stderr
	}
	result, err := withApprovals(ctx, g, func(caller service.Caller, bar *progress) (service.HarnessResult, error) {
		if request.TTY {
			// A question would cover the harness's screen and take its keys, even for a request of the harness's own:
			// Codex fetches its announcements at each start, and has no setting against that.
			caller.Ask = nil
		}
		request.Started = bar.stop
		request.Ready = func(notices []string) {
			bar.stop()
			g.notices(service.Notes{Notices: notices})
		}
		defer g.lendTerminal(&request.StreamRequest)()
		return g.service().RunHarness(ctx, caller, request)
	})
	if err != nil {
		return err
	}

	status := reportAttached(ctx, g, result.ExecResult, result)
	if g.json {
		return status
	}
	summarizeRun(g, result)
	return status
}

// summarizeRun lists what changed. It writes to standard error, since standard output is the harness's.
func summarizeRun(g *globals, result service.HarnessResult) {
	if result.ChangedCount == 0 {
		g.note("%s: the sandbox has no changes to apply.", program)
		return
	}
	g.note("%s: the sandbox has %s to apply:", program, text.Count(result.ChangedCount, "change"))
	writeChanges(g.stderr, result.Changes)
	var flag string
	if g.sandbox != service.DefaultSandbox {
		flag = " --sandbox " + g.sandbox
	}
	g.note("Review with `%[1]s diff%[2]s`, and keep with `%[1]s apply%[2]s`.", program, flag)
	if result.Before != "" && result.Before != result.Checkpoint {
		g.note("Undo this run with `%s restore%s %s`.", program, flag, result.Before)
	}
}
