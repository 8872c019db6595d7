// Package cli is the command line, and the place where all the parts are wired together.
//
// A command opens only what it needs. Its result goes to standard output, and everything else to
// standard error. With --json, standard output holds only JSON, for a failure too. Text that comes
// from a sandbox or a model is made visible before a terminal sees it, except for the live output of a
// command that the user asked to run.
//
// A command is a method of app in a file of its own, and one entry in [app.groups].
package cli

import (
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
)

const program = "sandbox-mcp"

// An app is one run of the command line: its global flags and its streams.
type app struct {
	flags   config.Flags
	sandbox string
	json    bool
	// sandboxNamed is set if --sandbox was given.
	sandboxNamed bool
	// identity is the tenant for whom the operator acts, if any.
	identity auth.Identity

	stdin          *os.File
	stdout, stderr *os.File

	// started is set once the command line is known to be well formed.
	started bool
}

// Main runs the command that args name, without the program's own name, and returns the exit code.
func Main(args []string) int {
	a := &app{stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr}
	ctx, stop := watchSignals(context.Background())
	defer stop()

	root := a.rootCommand()
	root.SetArgs(append([]string{}, args...)) // cobra takes nil to mean os.Args
	cmd, err := root.ExecuteContextC(ctx)
	if err != nil && !a.started {
		a.json = a.json || asksForJSON(args)
		err = usageError(cmd, err)
	}
	return a.finish(ctx, cmd, err)
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   program,
		Short: "Sandboxes with undo for coding agents",
		Long: `sandbox-mcp gives a coding agent an isolated copy of your project to work in. Every change there is
checkpointed, and nothing reaches your files until it is applied.`,
		Example: `  sandbox-mcp install claude
  sandbox-mcp exec -- go test ./...
  sandbox-mcp diff
  sandbox-mcp apply`,
		Version:           buildVersion().Version,
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: a.start,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	root.SetFlagErrorFunc(explainFlagError)

	flags := root.PersistentFlags()
	flags.StringVar(&a.flags.Project, "project", "", "the project's `folder` (default: the git repository around the current folder)")
	flags.StringVar(&a.flags.Config, "config", "", "the configuration `file` to use in place of the project's sandbox-mcp.yaml")
	flags.StringVar(&a.flags.StateDir, "state-dir", "", "the `folder` for sandboxes and checkpoints (default: $SANDBOX_MCP_STATE_DIR, or $XDG_STATE_HOME/sandbox-mcp)")
	flags.StringVar(&a.sandbox, "sandbox", service.DefaultSandbox, "the sandbox's `name`")
	flags.StringVar(&a.identity.User, "user", "", "act on the sandboxes, approvals and audit log of this `user` of the HTTP server")
	flags.StringVar(&a.identity.Org, "org", "", "that user's `organisation`")
	flags.BoolVar(&a.json, "json", false, "print the result, or the error, as JSON")
	_ = root.MarkPersistentFlagDirname("project")
	_ = root.MarkPersistentFlagDirname("state-dir")
	_ = root.MarkPersistentFlagFilename("config", "yaml", "yml", "json")
	_ = root.RegisterFlagCompletionFunc("sandbox", a.completeSandboxes)

	for _, g := range a.groups() {
		root.AddGroup(&cobra.Group{ID: g.title, Title: g.title + ":"})
		for _, cmd := range g.commands {
			cmd.GroupID = g.title
			root.AddCommand(cmd)
		}
		root.SetHelpCommandGroupID(g.title)
	}
	return root
}

// start finishes the checks that cobra would make later, so that any error before it is one of usage.
func (a *app) start(cmd *cobra.Command, args []string) error {
	if cmd.Name() == "help" { // cobra's own succeeds on an unknown topic
		if _, _, err := cmd.Root().Find(args); err != nil {
			return err
		}
	}
	if err := cmd.ValidateRequiredFlags(); err != nil {
		return err
	}
	if err := cmd.ValidateFlagGroups(); err != nil {
		return err
	}
	// An unset shell variable must not come to mean the default sandbox, or no policy.
	for _, name := range []string{"project", "config", "state-dir", "sandbox"} {
		if flag := cmd.Root().PersistentFlags().Lookup(name); flag.Changed && flag.Value.String() == "" {
			return fmt.Errorf("--%s is empty; give it a value, or leave it out", name)
		}
	}
	if err := a.checkIdentity(cmd); err != nil {
		return err
	}
	a.flags.Team = a.identity.User != ""
	a.sandboxNamed = cmd.Root().PersistentFlags().Changed("sandbox")
	a.started = true
	return nil
}

// asksForJSON finds --json on a command line whose parsing stopped before it.
func asksForJSON(args []string) bool {
	for _, arg := range args {
		switch arg {
		case "--":
			return false
		case "--json", "--json=true":
			return true
		}
	}
	return false
}
