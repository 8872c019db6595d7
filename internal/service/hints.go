package service

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/files/outside"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	// maxHints is how many things of one kind a result explains.
	maxHints = 3
	// searchLifetime is how long the paths that lead out of a project are remembered.
	searchLifetime = 30 * time.Second
)

// A failedCommand is what there is to go by. A sandbox does not see which system calls failed.
type failedCommand struct {
	line, output string
}

// explainFailure tells what a failed command lacked that the host has, and offers the host's services that it tried to
// reach. It does nothing for a command that succeeded or still runs.
func (c *allowedCall) explainFailure(ctx context.Context, state wire.Result, result *ExecResult) {
	if state.Running || state.ExitCode == 0 || state.Killed {
		return
	}
	offers := c.explain(ctx, failedCommand{line: c.action.Subject, output: state.Stderr + "\n" + state.Stdout})
	result.Refused, result.Approvals = append(result.Refused, offers...), append(result.Approvals, offers...)
}

// explainSetup does the same for the error of a set-up, which quotes the step and its output.
func (c *allowedCall) explainSetup(ctx context.Context, err error) {
	if err == nil || errors.Is(err, sandbox.ErrSetupRunning) {
		return
	}
	for _, offer := range c.explain(ctx, failedCommand{output: err.Error()}) {
		c.note(offer.Reason)
	}
}

// explain returns the offers that wait for an answer.
func (c *allowedCall) explain(ctx context.Context, failed failedCommand) []Connection {
	if c.conn.Unisolated {
		return nil
	}
	if strings.Contains(failed.output, "sudo: ") {
		c.hint(ctx, "sudo does not work in a sandbox. Install into the workspace or the home folder, or ask the user to "+outside.SudoRemedy+".")
	}
	if strings.Contains(failed.output, "Permission denied (publickey") {
		c.hint(ctx, "The user's ssh keys and agent never enter a sandbox. The user can run ssh for you through a host tool, under `bridge.tools`.")
	}
	// The rest would tell a tenant about the server's machine.
	if c.caller.Remote || c.caller.Tenant != "" || c.backend.service.options.Shared {
		return nil
	}
	c.hintAtPaths(ctx, failed)
	c.hintAtVariables(ctx, failed)
	return c.offerHostPorts(ctx, failed)
}

// hint adds a line to the result, unless this client has had it from this sandbox.
func (c *allowedCall) hint(ctx context.Context, line string) {
	if first, _ := wire.FirstTime.Call(ctx, c.conn.Session, c.caller.ClientID+" "+line); first { // A result can do without.
		c.note(line)
	}
}

func containsAny(s string, phrases ...string) bool {
	s = strings.ToLower(s)
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(s, phrase) })
}

// outsidePaths remembers a search of the project, so that a run of failures pays for one.
type outsidePaths struct {
	mu      sync.Mutex
	found   []outside.Path
	expires time.Time
}

func (o *outsidePaths) of(project string) []outside.Path {
	o.mu.Lock()
	defer o.mu.Unlock()
	if time.Now().After(o.expires) {
		o.found, o.expires = outside.Find(project).Paths, time.Now().Add(searchLifetime)
	}
	return o.found
}

func (c *allowedCall) hintAtPaths(ctx context.Context, failed failedCommand) {
	project := c.loaded.Config.Workspace.Source.Path
	if project == "" || !containsAny(failed.output, "no such", "enoent", "not exist", "not found", "not find", "n't find", "not resolve", "to resolve", "no module") {
		return
	}
	mentioned, room := words(failed.line+" "+failed.output), maxHints
	for _, p := range c.link.outsidePaths.of(project) {
		names := func(word string) bool {
			word = "/" + strings.TrimRight(word, ".,") + "/"
			return slices.ContainsFunc([]string{p.Written, p.Target, p.Name}, func(name string) bool {
				return name != "" && strings.Contains(word, "/"+strings.Trim(name, "/")+"/")
			})
		}
		if room == 0 || !slices.ContainsFunc(mentioned, names) {
			continue
		}
		if _, err := wire.Stat.Call(ctx, c.conn.Session, wire.Path{Name: p.Target}); errors.Is(err, errs.NotFound) {
			room--
			c.hint(ctx, text.Line(fmt.Sprintf("%s leads to %s, which is outside the project and so not in the sandbox. The user can show it with %s.",
				c.layout.shown(p.File), p.Written, p.Remedy())))
		}
	}
}

var variableName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\b[A-Z][A-Z0-9_]+\b`) })

// hintAtVariables names the variables that a command or its complaint mentions, and that only the user's shell has.
func (c *allowedCall) hintAtVariables(ctx context.Context, failed failedCommand) {
	var names []string
	for line := range strings.Lines(failed.line + "\n" + failed.output) {
		for _, name := range variableName().FindAllString(line, -1) {
			if slices.Contains(names, name) || !outside.InShell(name) || strings.Contains(failed.line, name+"=") {
				continue
			}
			// A plain word, such as DEBUG, is more often no variable.
			if strings.Contains(name, "_") || strings.Contains(failed.line, name) ||
				containsAny(line, "variable", "env", "not set", "unset", "missing", "required", "defined", "keyerror") {
				names = append(names, name)
			}
		}
	}
	if len(names) == 0 {
		return
	}
	inherited, errGuest := wire.Getenv.Call(ctx, c.conn.Session, names)
	configured, errConfig := c.conn.Env()
	linked, err := c.link.env(ctx)
	if errors.Join(errGuest, errConfig, err) != nil {
		return // The command's own result matters more.
	}
	env := slices.Concat(assignments(inherited), configured.Vars, linked.Vars, assignments(c.ownVariables))
	names = slices.DeleteFunc(names, func(name string) bool {
		return slices.ContainsFunc(env, func(variable string) bool { return strings.HasPrefix(variable, name+"=") })
	})
	for _, name := range names[:min(len(names), maxHints)] {
		c.hint(ctx, fmt.Sprintf("The user's shell has the variable %s, but the sandbox does not. The user can pass it with %s.", name, outside.VariableRemedy(name)))
	}
}
