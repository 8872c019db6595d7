package cli

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/cli/install"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/tools"
)

type installResult struct {
	*install.Plan
	DryRun bool `json:"dry_run,omitempty"`
}

type installOptions struct {
	install.Request
	dryRun bool
}

func newInstallCommand(g *globals) *cobra.Command {
	opts := installOptions{Request: install.Request{Scope: install.ScopeUser}}
	cmd := &cobra.Command{
		Use:   "install " + strings.Join(install.Clients(), "|"),
		Short: "Add the server to an agent's client",
		Long: `Add the server to a client's settings, under the name sandbox. The client is told not to ask before each call,
since the server's policy does that, and to wait for long ones. The rest of each file stays as it is, comments included.

The entry pins this program's path, the state folder, and any --config, --project or --sandbox. Run install again to
upgrade what an earlier release wrote.`,
		Example: `  sandbox-mcp install claude
  sandbox-mcp install codex --exclusive
  sandbox-mcp install vscode --scope project --dry-run
  sandbox-mcp install cursor --remove`,
		ValidArgs: install.Clients(),
		Args:      needs(1, 1),
		RunE:      func(_ *cobra.Command, args []string) error { return runInstall(g, opts, args[0]) },
	}
	choiceFlag(cmd, &opts.Scope, "scope", "for all your projects, or in this project's own files", install.ScopeUser, install.ScopeProject)
	cmd.Flags().BoolVarP(&opts.dryRun, "dry-run", "n", false, "show the lines that would change, and write nothing")
	cmd.Flags().BoolVar(&opts.Remove, "remove", false, "take back all that install added, --exclusive too")
	cmd.Flags().BoolVar(&opts.Exclusive, "exclusive", false, "also switch off the client's own shell and file tools, where it can")
	cmd.Flags().BoolVar(&opts.Force, "force", false, "even if the entry named sandbox is another program's")
	return cmd
}

func runInstall(g *globals, opts installOptions, client string) error {
	opts.Client = strings.ToLower(client)
	opts.Sandbox = g.namedSandbox()
	plan, err := planInstall(g.flags, opts.Request)
	if err == nil && !opts.dryRun {
		err = plan.Apply()
	}
	if err != nil {
		return err
	}
	result := installResult{plan, opts.dryRun}
	return g.show(result, func(w io.Writer) { writeInstalled(w, result, opts.Remove) })
}

func planInstall(flags config.Flags, request install.Request) (_ *install.Plan, err error) {
	if request.Places, err = config.Locate(flags); err != nil {
		return nil, err
	}
	if request.Binary, err = ownPath(); err != nil {
		return nil, err
	}
	request.PinProject, request.Environ, request.Tools = flags.Project != "", os.Environ(), tools.Names()
	if request.Remove {
		return install.Prepare(request)
	}

	var notes []string
	loaded, err := config.Load(request.Places)
	switch {
	case err == nil:
		request.Config = loaded.Config
	case request.Places.ConfigFile != "":
		return nil, err // a server that is pinned to this file could never work
	default:
		notes = append(notes, "The configuration does not load, so its secrets were not passed on; install again once it does: "+err.Error())
	}
	if strings.Contains(request.Binary, "/go-build") {
		notes = append(notes, "This program was started by go run, and Go will delete it; use go install, then install again.")
	}
	plan, err := install.Prepare(request)
	if err != nil {
		return nil, err
	}
	plan.Notes = append(plan.Notes, notes...)
	return plan, nil
}

// ownPath returns this program's absolute path. It prefers the one that the user typed, since a
// package manager's link outlives the version that it leads to.
func ownPath() (string, error) {
	actual, err := os.Executable()
	if err != nil {
		return "", errs.Unavailable.Errorf("find this program's own path: %w", err)
	}
	if found, err := exec.LookPath(os.Args[0]); err == nil {
		if typed, err := filepath.Abs(found); err == nil && sameFile(typed, actual) {
			return typed, nil
		}
	}
	return actual, nil
}

func sameFile(a, b string) bool {
	first, errFirst := os.Stat(a)
	second, errSecond := os.Stat(b)
	return errFirst == nil && errSecond == nil && os.SameFile(first, second)
}

func writeInstalled(w io.Writer, result installResult, removing bool) {
	changed := false
	for _, file := range result.Files {
		changed = changed || file.Operation != install.Unchanged
		if result.DryRun && file.Diff != "" {
			writeIndented(w, "", strings.ReplaceAll(file.Diff, "\r\n", "\n"))
		} else {
			writeLine(w, "%s %s", file.Operation, file.Path)
		}
	}
	switch {
	case result.DryRun:
		writeLine(w, "Nothing was written.")
	case removing && changed:
		writeLine(w, "Removed the server from %s.", result.Client)
	case removing:
		writeLine(w, "The server is not installed in %s, in the %s scope.", result.Client, result.Scope)
	default:
		writeLine(w, "Installed in %s as %q. Restart it to use the server.", result.Client, install.ServerName)
	}
	for _, note := range result.Notes {
		writeLine(w, "%s", note)
	}
}
