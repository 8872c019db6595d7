// Package harness prepares a coding agent to run inside a sandbox: Claude Code, Codex or OpenCode.
//
// The user's and the workspace's instructions, skills and plugins are projected into the harness's own folder
// in the sandbox's home, once for each definition and environment. Nothing is written to the workspace. The
// key to the model and the token of a repository of skills never enter the sandbox, and any other secret
// reaches the harness only in its environment. Each harness asks the bridge before a command or a file write,
// and does neither without an answer. One that cannot be set up to do so is not started.
package harness

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service/agents"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	// permissionTool is the bridge's, which lists it only at a URL with the query "permission".
	permissionTool = "sandbox_permission"
	// hookTimeout outlasts any person's absence.
	hookTimeout = 20 * 24 * time.Hour
	hookStatus  = "Asking the sandbox's policy"
	// toolTimeout leaves the ending of a host tool's call to the bridge.
	toolTimeout = 24 * time.Hour
	// probeTimeout bounds a question to the harness's program before it starts.
	probeTimeout = time.Minute
)

// A Harness describes one agent program.
type Harness struct {
	agents.Program

	instructionsFile string
	headlessWords    []string // any of these among its arguments means that it shows no interface
	// ownFolders, in the user's own folder on the host, hold instructions in Markdown.
	ownFolders []string
	// loginFile is where it keeps a login that was made in the sandbox: in its folder, or with ~/ in the home.
	loginFile string

	// addMarketplace and addPlugin start a command that takes one more word. Without them, configure
	// must see to plugins.
	addMarketplace, addPlugin, removePlugin []string
	// files, if set, returns more files to project.
	files func(*run) []file
	// configure completes the launch with all that may differ between runs.
	configure func(context.Context, *run) error
}

func all() []Harness { return []Harness{claudeCode(), codex(), openCode()} }

// Names lists the harnesses.
func Names() (names []string) {
	for _, h := range all() {
		names = append(names, h.Name)
	}
	return names
}

// Find returns the harness of that name.
func Find(name string) (Harness, error) {
	if i := slices.Index(Names(), name); i >= 0 {
		return all()[i], nil
	}
	return Harness{}, errs.InvalidArgument.Errorf("%.60q is not a harness; use one of %s", name, strings.Join(Names(), ", "))
}

// Headless reports whether these arguments make the harness run one task, with no use for a terminal.
func (h Harness) Headless(args []string) bool {
	return slices.ContainsFunc(options(args), func(arg string) bool { return slices.Contains(h.headlessWords, arg) })
}

// options leaves out the words after --, which a harness takes as text.
func options(args []string) []string {
	if end := slices.Index(args, "--"); end >= 0 {
		return args[:end]
	}
	return args
}

// A Request says where and how a harness is to run.
type Request struct {
	Session *wire.Session
	Root    string // of the workspace
	Config  *config.Loaded
	// Environment differs each time that the sandbox is rebuilt. The home folder stays, but is projected into anew.
	Environment string
	// Command has what any command in the sandbox gets: its folder, variables, secrets and owner.
	Command wire.ExecRequest
	Args    []string
	// ApprovalWait is how long a harness that asks the bridge for permission waits for a person.
	ApprovalWait time.Duration
	Progress     func(step string)
	// OpenRoute serves a route from this process until the run ends, and returns its URL in the sandbox.
	OpenRoute func(name string, route config.Route) (string, error)
}

// A Launch is a harness that is ready to start.
type Launch struct {
	Command wire.ExecRequest
	Notices []string // for the user, a line each
}

// A run is a launch in the making.
type run struct {
	Harness
	Request
	launch Launch

	inherited    map[string]string // from the guest's own environment
	home, folder string
	servers      []server
	projected    projection
}

// Prepare projects the workspace's definition if that is still to do, and returns the command to run.
// The caller must keep other processes from preparing the same sandbox meanwhile.
func (h Harness) Prepare(ctx context.Context, request Request) (Launch, error) {
	r := &run{Harness: h, Request: request, launch: Launch{Command: request.Command}}
	r.launch.Command.Argv = []string{h.Name}
	r.launch.Command.Env, r.launch.Command.Secrets = slices.Clone(request.Command.Env), slices.Clone(request.Command.Secrets)
	for _, step := range []func(context.Context, *run) error{locate, checkInstalled, resolveServers, h.configure, project} {
		if err := step(ctx, r); err != nil {
			return Launch{}, err
		}
	}
	r.addArgs(request.Args...)
	return r.launch, nil
}

func locate(ctx context.Context, r *run) (err error) {
	if r.inherited, err = wire.Getenv.Call(ctx, r.Session, []string{"HOME", r.FolderVariable}); err != nil {
		return err
	}
	r.home = r.getenv("HOME")
	r.folder = cmp.Or(r.getenv(r.FolderVariable), path.Join(r.home, r.UsualFolder))
	for _, folder := range []string{r.home, r.folder} {
		if !path.IsAbs(folder) || r.inWorkspace(folder) {
			return errs.InvalidArgument.Errorf("%s needs a folder for its settings outside the workspace, which %q is not; set HOME or %s in workspace.env to one",
				r.Title, folder, r.FolderVariable)
		}
	}
	return nil
}

func (r *run) inWorkspace(name string) bool {
	return strings.HasPrefix(path.Clean(name)+"/", r.Root+"/")
}

func checkInstalled(ctx context.Context, r *run) error {
	probe := r.Command
	probe.Command, probe.TTY = "command -v "+r.Name, false
	result, err := wire.Exec.Call(ctx, r.Session, probe)
	if err != nil || result.ExitCode == 0 {
		return err
	}
	return errs.Unavailable.Errorf("%s is not installed in the sandbox: there is no %s on its PATH. The native provider shows the programs on your own PATH, "+
		"so run `npm install -g %s` on this machine, and then `sandbox-mcp stop`. For a container, add that command to the image or to workspace.setup",
		r.Title, r.Name, r.Package)
}

// getenv returns a variable as the harness will see it.
func (r *run) getenv(name string) string {
	for _, variable := range slices.Backward(r.launch.Command.Env) {
		if value, ok := strings.CutPrefix(variable, name+"="); ok {
			return value
		}
	}
	return r.inherited[name]
}

func (r *run) setenv(name, value string) {
	r.launch.Command.Env = append(r.launch.Command.Env, name+"="+value)
}

// setDefault sets a variable unless the user has.
func (r *run) setDefault(name, value string) {
	if r.getenv(name) == "" {
		r.setenv(name, value)
	}
}

func (r *run) addArgs(args ...string) {
	r.launch.Command.Argv = append(r.launch.Command.Argv, args...)
}

func (r *run) note(notice string) { r.launch.Notices = append(r.launch.Notices, text.Line(notice)) }

// permissionURL returns the bridge's address with the query that its permission tool reads.
func (r *run) permissionURL(dialect string) string {
	address := fmt.Sprintf("%s?permission=%s&wait=%s", r.getenv(bridgeURLVariable), dialect, r.ApprovalWait)
	if !r.interactive() {
		address += "&headless"
	}
	return address
}

func (r *run) interactive() bool { return r.Command.TTY && !r.Headless(r.Args) }

// requireVersion refuses a harness that would go ahead when its hook fails.
func (r *run) requireVersion(ctx context.Context) error {
	probe := r.launch.Command
	probe.Argv, probe.TTY, probe.Timeout = []string{r.Name, "--version"}, false, probeTimeout
	result, err := wire.Exec.Call(ctx, r.Session, probe)
	if err != nil {
		return err
	}
	return r.CheckVersion(result.Stdout, result.Stderr)
}
