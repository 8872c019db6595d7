package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/cli/launch"
	"sandbox-mcp/internal/cli/launch/claude"
	"sandbox-mcp/internal/cli/launch/codex"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
)

// launchClients lists the clients that with can start.
func launchClients() []launch.Client {
	return []launch.Client{claude.Client(), codex.Client()}
}

func newWithCommand(g *globals) *cobra.Command {
	clients := launchClients()
	var names []string
	for _, client := range clients {
		names = append(names, client.Name)
	}
	return &cobra.Command{
		Use:   "with " + strings.Join(names, "|") + " [-- ARG...]",
		Short: "Start your own agent, with its work in a sandbox",
		Long: `Start your own agent on this machine, with its login, settings, instructions and skills. Everything that
it runs or writes happens in a sandbox. This holds for one launch, and edits none of your files. The words
after -- are the agent's own. Without --sandbox it takes the first of default, default-2, ... that no other
agent is using.

When the agent exits, its unapplied work is listed. The exit code is the agent's, or 125 if it could not
be started.`,
		Example: `  sandbox-mcp with claude
  sandbox-mcp with claude -- --continue
  sandbox-mcp with claude --sandbox fix -- -p 'Fix the failing test'`,
		ValidArgs:   names,
		Annotations: map[string]string{passesExitCode: "", stdoutIsProtocol: ""},
		Args: func(cmd *cobra.Command, args []string) error {
			switch {
			case len(args) == 0 || cmd.ArgsLenAtDash() == 0 || !slices.Contains(names, args[0]):
				return fmt.Errorf("name a client: %s", strings.Join(names, " or "))
			case len(args) > 1 && cmd.ArgsLenAtDash() != 1:
				return fmt.Errorf("put -- between %s and its own arguments", args[0])
			case g.identity.User != "":
				return errors.New("your own agent works in your own sandboxes; leave out --user and --org")
			case g.json:
				return fmt.Errorf("the output is that of %s; leave out --json, or put the client's own flag after --", args[0])
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			return runWith(cmd.Context(), g, clients[slices.Index(names, args[0])], args[1:])
		},
	}
}

func runWith(ctx context.Context, g *globals, client launch.Client, args []string) error {
	path, err := client.Find(ctx)
	if err != nil {
		return err
	}
	// The client draws on the terminal, so warnings wait until it has exited.
	var warnings bytes.Buffer
	log := slog.New(slog.NewTextHandler(&warnings, &slog.HandlerOptions{Level: slog.LevelWarn}))
	options := g.serviceOptions(log)
	options.Serving = true
	g.svc = service.New(options)

	holder := g.caller()
	holder.Holds, holder.Sandbox = true, g.namedSandbox()
	if g.sandbox, err = g.svc.TakeSandbox(ctx, holder); err != nil {
		return err
	}
	// The first copy and the set-up come now, where the user sees them and no time limit of the client's runs.
	started, err := call(ctx, g, (*service.Service).Start, service.Target{})
	if err != nil {
		return err
	}
	g.notices(started)
	if work, _ := savedWork(ctx, g); work != "" { // The closing words report a store that cannot be read.
		g.note("%s: %s works in the sandbox %s, which has %s from before.", program, client.Title, g.sandbox, work)
	} else {
		g.note("%s: %s works in the sandbox %s.", program, client.Title, g.sandbox)
	}

	code, err := client.Run(ctx, path, launch.Options{Service: g.svc, Sandbox: g.sandbox, Args: args, Version: buildVersion().Version, Log: log})
	// Failures from here on are only reported, so that the exit code stays the client's.
	if errClose := g.closeService(ctx, sandbox.Ending{Err: err}); errClose != nil {
		g.note("%s: %s", program, errClose)
	}
	_, _ = warnings.WriteTo(g.stderr)
	if err != nil {
		return err
	}
	summarizeLaunch(context.WithoutCancel(ctx), g, client)
	if code != 0 {
		return exitStatus(code)
	}
	return nil
}

// summarizeLaunch says what is unapplied, and the next command.
func summarizeLaunch(ctx context.Context, g *globals, client launch.Client) {
	var flag string
	if g.sandbox != service.DefaultSandbox || g.sandboxNamed {
		flag = " --sandbox " + g.sandbox
	}
	// The client has just printed a command of its own for this, which would go on outside the sandbox.
	if isTerminal(g.stdout) {
		g.note("%s: to resume in the sandbox, run `%[1]s with %s%s -- %s`.", program, client.Name, flag, client.Resume)
	}
	switch work, err := savedWork(ctx, g); {
	case err != nil:
		g.note("%s: the sandbox's work could not be listed: %s. Try `%[1]s diff%[3]s`.", program, err, flag)
	case work == "":
		g.note("%s: the sandbox %s has nothing to apply.", program, g.sandbox)
	default:
		g.note("%s: the sandbox %s has %s.", program, g.sandbox, work)
		g.note("Review it with `%[1]s diff%[2]s`, and keep it with `%[1]s apply%[2]s`.", program, flag)
	}
}

// savedWork describes what the sandbox's newest checkpoint has not applied, or returns "".
func savedWork(ctx context.Context, g *globals) (string, error) {
	all, err := g.service().OtherWork(ctx, service.Caller{User: true})
	if i := slices.IndexFunc(all, func(work service.Work) bool { return work.Sandbox == g.sandbox }); i >= 0 {
		return all[i].Summary, nil
	}
	return "", err
}
