// Package cli is the command line, and the place where all the parts are wired together.
//
// A command opens only what it needs. Its result goes to standard output, and everything else to
// standard error. With --json, standard output holds only JSON, for a failure too. Text that comes
// from a sandbox or a model is made visible before a terminal sees it, except for the live output of a
// command that the user asked to run.
//
// Each command, or family of commands, is in a file cmd_NAME.go and is listed in [commandGroups]. It
// consists of its options, a constructor that declares its help and flags, and a run function. Where the
// flags fill a request to the service, that request is the options. Where the work is one call to the
// service, [perform] is the run function. What all commands share is in [globals].
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
)

const program = "sandbox-mcp"

// Main runs the command that args name, without the program's own name, and returns the exit code.
func Main(args []string) int {
	g := newGlobals()
	ctx, stop := watchSignals(context.Background())
	defer stop()

	root := newRootCommand(g)
	root.SetArgs(append([]string{}, args...)) // cobra takes nil to mean os.Args
	cmd, err := root.ExecuteContextC(ctx)
	if err != nil && !g.validated {
		g.json = g.json || asksForJSON(args)
		err = usageError(cmd, err)
	}
	return reportExit(ctx, g, cmd, errors.Join(err, g.closeService(ctx, sandbox.Ending{})))
}

func newRootCommand(g *globals) *cobra.Command {
	root := &cobra.Command{
		Use:   program,
		Short: "Sandboxes with undo for coding agents",
		Long: `sandbox-mcp gives a coding agent an isolated copy of your project to work in. Every change there is
checkpointed, and nothing reaches your files until it is applied.`,
		Example: `  sandbox-mcp with claude
  sandbox-mcp exec -- go test ./...
  sandbox-mcp diff
  sandbox-mcp apply`,
		Version:           buildVersion().Version,
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: func(cmd *cobra.Command, args []string) error { return validate(g, cmd, args) },
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.SetOut(g.stdout)
	root.SetErr(g.stderr)
	root.SetFlagErrorFunc(explainFlagError)

	flags := root.PersistentFlags()
	flags.StringVar(&g.flags.Project, "project", "", "the project's `folder` (default: the git repository around the current folder)")
	flags.StringVar(&g.flags.Config, "config", "", "the configuration `file` to use in place of the project's sandbox-mcp.yaml")
	flags.StringVar(&g.flags.StateDir, "state-dir", "", "the `folder` for sandboxes and checkpoints (default: $SANDBOX_MCP_STATE_DIR, or $XDG_STATE_HOME/sandbox-mcp)")
	flags.StringVar(&g.sandbox, "sandbox", service.DefaultSandbox, "the sandbox's `name`")
	flags.StringVar(&g.identity.User, "user", "", "act on the sandboxes, approvals and audit log of this `user` of the HTTP server")
	flags.StringVar(&g.identity.Org, "org", "", "that user's `organisation`")
	flags.BoolVar(&g.json, "json", false, "print the result, or the error, as JSON")
	_ = root.MarkPersistentFlagDirname("project")
	_ = root.MarkPersistentFlagDirname("state-dir")
	_ = root.MarkPersistentFlagFilename("config", "yaml", "yml", "json")
	_ = root.RegisterFlagCompletionFunc("sandbox", complete(g, sandboxNames))

	for _, group := range commandGroups(g) {
		root.AddGroup(&cobra.Group{ID: group.title, Title: group.title + ":"})
		for _, cmd := range group.commands {
			cmd.GroupID = group.title
			root.AddCommand(cmd)
		}
		root.SetHelpCommandGroupID(group.title)
	}
	return root
}

// validate checks the command line before a command runs. It includes the checks that cobra would only
// make later, so that every error up to here can be reported as a usage error.
func validate(g *globals, cmd *cobra.Command, args []string) error {
	if cmd.Name() == "help" { // cobra's help command would succeed on an unknown topic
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
	// An empty --user, or --org alone, must not come to mean somebody else. Only tokens can be selected by --org alone.
	selectsTokens := strings.HasPrefix(cmd.CommandPath(), program+" token")
	if cmd.Flags().Changed("user") || g.identity.Org != "" && !selectsTokens {
		if err := g.identity.Check(); err != nil {
			return err
		}
	}
	g.flags.Team = g.identity.User != ""
	g.sandboxNamed = cmd.Root().PersistentFlags().Changed("sandbox")
	g.validated = true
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

// A group is one heading of the help, with its commands.
type group struct {
	title    string
	commands []*cobra.Command
}

// commandGroups lists every command.
func commandGroups(g *globals) []group {
	return []group{
		{"Run", []*cobra.Command{
			newWithCommand(g),
			newServeCommand(g),
			newExecCommand(g),
			newShellCommand(g),
			newRunCommand(g),
			newProcessCommand(g),
			newPreviewCommand(g),
			newWatchCommand(g),
			newCpCommand(g),
			newBridgeCommand(g),
		}},
		{"Review and undo", []*cobra.Command{
			newStatusCommand(g),
			newDiffCommand(g),
			newApplyCommand(g),
			newPullCommand(g),
			newHistoryCommand(g),
			newSnapshotCommand(g),
			newRestoreCommand(g),
			newUICommand(g),
		}},
		{"Sandboxes", []*cobra.Command{
			newLsCommand(g),
			newInfoCommand(g),
			newCreateCommand(g),
			newForkCommand(g),
			newStopCommand(g),
			newStartCommand(g),
			newRmCommand(g),
			newAdoptCommand(g),
			newKeyCommand(g),
			newPoolCommand(g),
			newStrategiesCommand(g),
		}},
		{"Policy", []*cobra.Command{
			newApprovalsCommand(g),
			newApproveCommand(g),
			newDenyCommand(g),
			newPolicyCommand(g),
			newAuditCommand(g),
			newTrustCommand(g),
		}},
		{"Operation", []*cobra.Command{
			newTokenCommand(g),
			newGCCommand(g),
			newVerifyCommand(g),
		}},
		{"Set-up", []*cobra.Command{
			newInstallCommand(g),
			newDoctorCommand(g),
			newConfigCommand(g),
			newVersionCommand(g),
			newCompletionCommand(g),
		}},
	}
}

// release is set when a release is linked: -X sandbox-mcp/internal/cli.release=VERSION.
var release string

// A version says which build this is.
type version struct {
	Version  string `json:"version"`
	Commit   string `json:"commit,omitempty"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func buildVersion() version {
	v := version{Version: "devel", Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
	if info, ok := debug.ReadBuildInfo(); ok {
		if info.Main.Version != "" && info.Main.Version != "(devel)" {
			v.Version = info.Main.Version
		}
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				v.Commit = setting.Value
			}
		}
	}
	if release != "" {
		v.Version = release
	}
	return v
}

func newVersionCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version",
		Example: "  sandbox-mcp version --json",
		Args:    needs(0, 0),
		RunE: func(*cobra.Command, []string) error {
			v := buildVersion()
			return g.show(v, func(w io.Writer) { fmt.Fprintf(w, "%s %s (%s, %s)\n", program, v.Version, v.Go, v.Platform) })
		},
	}
}
