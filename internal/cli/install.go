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
)

// An installed is the result of install.
type installed struct {
	*install.Plan
	DryRun bool `json:"dry_run,omitempty"`
}

func (a *app) installCommand() *cobra.Command {
	request := install.Request{Scope: install.ScopeUser}
	var dryRun bool
	cmd := &cobra.Command{
		Use:   "install " + strings.Join(install.Clients(), "|"),
		Short: "Add the server to an agent's client",
		Long: `Add the server to a client's settings, under the name sandbox. The rest of the file stays as it is, comments
included. The entry pins this program's path, the state folder, and any --config, --project or --sandbox.`,
		Example: `  sandbox-mcp install claude
  sandbox-mcp install codex --exclusive
  sandbox-mcp install vscode --scope project --dry-run
  sandbox-mcp install cursor --remove`,
		ValidArgs: install.Clients(),
		Args:      needs(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Client = strings.ToLower(args[0])
			if cmd.Flags().Changed("sandbox") {
				request.Sandbox = a.sandbox
			}
			plan, err := a.planInstall(request)
			if err == nil && !dryRun {
				err = plan.Apply()
			}
			if err != nil {
				return err
			}
			result := installed{plan, dryRun}
			return a.show(result, func(w io.Writer) { writeInstalled(w, result, request.Remove) })
		},
	}
	choiceFlag(cmd, &request.Scope, "scope", "for all your projects, or in this project's own files", install.ScopeUser, install.ScopeProject)
	cmd.Flags().BoolVarP(&dryRun, "dry-run", "n", false, "show the lines that would change, and write nothing")
	cmd.Flags().BoolVar(&request.Remove, "remove", false, "take the server out again, and undo --exclusive")
	cmd.Flags().BoolVar(&request.Exclusive, "exclusive", false, "also switch off the client's own shell and file tools, where it can")
	cmd.Flags().BoolVar(&request.Force, "force", false, "even if the entry named sandbox is another program's")
	return cmd
}

func (a *app) planInstall(request install.Request) (_ *install.Plan, err error) {
	if request.Places, err = config.Locate(a.flags); err != nil {
		return nil, err
	}
	if request.Binary, err = ownPath(); err != nil {
		return nil, err
	}
	request.PinProject, request.Environ = a.flags.Project != "", os.Environ()
	if request.Remove {
		return install.Prepare(request)
	}

	var notes []string
	loaded, err := config.Load(request.Places)
	switch {
	case err == nil:
		request.Config = loaded.Config
	case request.Places.ConfigFile != "":
		return nil, err // the server that it pins could never work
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

func writeInstalled(w io.Writer, result installed, removing bool) {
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
