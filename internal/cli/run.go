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

func (a *app) runCommand() *cobra.Command {
	request := service.HarnessRequest{ApprovalWait: defaultApprovalWait}
	cmd := &cobra.Command{
		Use:   "run " + strings.Join(harness.Names(), "|") + " [-- ARG...]",
		Short: "Run a coding agent inside the sandbox",
		Long: `Run a coding agent inside the sandbox, with the workspace's instructions, skills and plugins, the host
tools and the policy. The words after -- are the agent's own. Without --sandbox it takes the first of
default, default-2, ... that no other agent is using.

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
			return a.withRun(cmd.Context(), func(svc *service.Service) error { return a.runHarness(cmd.Context(), svc, request) })
		},
	}
	streamFlags(cmd, &request.StreamRequest)
	cmd.Flags().Var(durationValue{&request.Timeout}, "timeout", "end the agent after this long")
	cmd.Flags().Var(durationValue{&request.ApprovalWait}, "approval-wait", "how long Claude Code waits for you to approve an action")
	return cmd
}

func (a *app) runHarness(ctx context.Context, svc *service.Service, request service.HarnessRequest) error {
	if err := a.takeSandbox(ctx, svc); err != nil {
		return err
	}
	result, err := a.attachHarness(ctx, svc, request)
	if err != nil {
		return err
	}
	err = a.conclude(ctx, result.ExecResult, result)
	if !a.json {
		a.summarize(result)
		if err != nil && ctx.Err() == nil && result.ChangedCount == 0 && a.hasNoKey(svc) {
			a.note("The sandbox has neither your login nor your key. If the agent could not reach its model, give it a route under bridge.routes; see docs/host-tools.md.")
		}
	}
	return err
}

// takeSandbox gives the agent a sandbox of its own, as a stdio server would, unless one was named.
func (a *app) takeSandbox(ctx context.Context, svc *service.Service) error {
	caller := a.caller()
	caller.Holds = true
	if !a.sandboxNamed {
		caller.Sandbox = ""
	}
	name, err := svc.TakeSandbox(ctx, caller)
	if err != nil {
		return err
	}
	if name != a.sandbox {
		a.note("%s: another agent is using the sandbox %s, so this one works in %s.", program, a.sandbox, name)
	}
	a.sandbox = name
	return nil
}

func (a *app) hasNoKey(svc *service.Service) bool {
	loaded, err := svc.Config(a.caller())
	return err == nil && len(loaded.Config.Bridge.Routes)+len(loaded.Config.Workspace.Secrets) == 0
}

func (a *app) attachHarness(ctx context.Context, svc *service.Service, request service.HarnessRequest) (result service.HarnessResult, err error) {
	request.TTY = isTerminal(a.stdin) && isTerminal(a.stdout) && !a.json && !request.Harness.Headless(request.Argv)
	// A headless harness reads its input to the end before it starts, and a terminal's never ends.
	if request.TTY || !isTerminal(a.stdin) {
		request.Stdin = a.input()
	}
	if !a.json {
		request.Stdout, request.Stderr = a.stdout, a.stderr
	}
	err = a.attempt(ctx, svc, func(caller service.Caller, bar *progress) error {
		request.Started = bar.stop
		request.Ready = func(notices []string) {
			bar.stop()
			a.notices(service.Notes{Notices: notices})
		}
		defer a.lendTerminal(&request.StreamRequest)()
		result, err = svc.RunHarness(ctx, caller, request)
		return err
	})
	return result, err
}

// summarize writes to standard error, since standard output is the harness's.
func (a *app) summarize(result service.HarnessResult) {
	if result.ChangedCount == 0 {
		a.note("%s: the sandbox has no changes to apply.", program)
		return
	}
	a.note("%s: the sandbox has %s to apply:", program, text.Count(result.ChangedCount, "change"))
	writeChanges(a.stderr, result.Changes)
	var flag string
	if a.sandbox != service.DefaultSandbox {
		flag = " --sandbox " + a.sandbox
	}
	a.note("Review with `%[1]s diff%[2]s`, and keep with `%[1]s apply%[2]s`.", program, flag)
	if result.Before != "" && result.Before != result.Checkpoint {
		a.note("Undo this run with `%s restore%s %s`.", program, flag, result.Before)
	}
}
