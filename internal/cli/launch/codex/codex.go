// Package codex launches Codex with its shell and its patches in a sandbox.
//
// Codex can hand every command and file operation to an exec-server. This package is one. It turns each request into
// a call to the service, so the sandbox needs no copy of Codex, and it refuses every method that it does not know.
// Codex then has no way to run a command on the host, even if the launcher dies.
//
// Codex is also told that it cannot start without our MCP tools, and those are served only once it has connected to
// the exec-server. So a Codex that would ignore the exec-server, for whatever reason, never gets to its first step.
package codex

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/cli/launch"
	"sandbox-mcp/internal/service/agents"
	"sandbox-mcp/internal/support/errs"
)

// connectTimeout is how long the tools wait for Codex to connect to the exec-server. Codex does that first.
const connectTimeout = 3 * time.Second

// Codex shows the first 250 characters up front.
const instructions = "Your shell and apply_patch work in an isolated copy of the project, at the same path. The user's files change only " +
	"on apply: review with diff, then apply. Every step is checkpointed; restore undoes it.\n" +
	"Take a snapshot before risky work. If apply conflicts, pull with on_conflict=markers, resolve, and apply again. " +
	"Only the user can grant an approval. If apply_patch fails to write, the next command's output says why."

// A setting is one key of Codex's configuration, with its value in TOML.
type setting struct{ key, value string }

// flag returns the arguments that give the setting. Codex takes its newer features only by their own flags.
func (s setting) flag() []string {
	switch feature, ok := strings.CutPrefix(s.key, "features."); {
	case !ok:
		return []string{"-c", s.key + "=" + s.value}
	case s.value == "true":
		return []string{"--enable", feature}
	default:
		return []string{"--disable", feature}
	}
}

// fixedSettings are those of every launch. They outrank the user's files and profiles.
func fixedSettings() []setting {
	return []setting{
		// Our sandbox takes the place of Codex's, and our policy asks the questions.
		{"sandbox_mode", `"danger-full-access"`},
		{"approvals_reviewer", `"user"`},
		{"features.shell_tool", "true"}, // install --exclusive switches it off
		// With this, a skill that was written in the sandbox could have Codex install an MCP server on the host.
		{"features.skill_mcp_dependency_install", "false"},
		// These let the model act on the host.
		{"features.config_tools", "false"},
		{"features.computer_use", "false"},
		{"features.browser_use", "false"},
	}
}

// Client describes Codex to the launcher.
func Client() launch.Client {
	return launch.Client{Program: agents.Codex(), Resume: "resume --last", Prepare: prepare}
}

func prepare(ctx context.Context, l *launch.Launch) (launch.Command, error) {
	home := agents.Codex().Folder(l.Places.Home)
	if err := checkEnvironment(home); err != nil {
		return launch.Command{}, err
	}
	arguments, err := parseArguments(l.Args)
	if err != nil {
		return launch.Command{}, err
	}
	servers, err := listServers(ctx, l.Program, arguments)
	if err != nil {
		return launch.Command{}, err
	}
	executor, err := newExecutor(l, servers)
	if err != nil {
		return launch.Command{}, err
	}

	tools := l.NewTools(instructions, "exec", "process", "read", "write", "edit", "search")
	// A tool that looks at the history must find the patch before it there.
	tools.Guard(func() error {
		executor.recorder.flush(context.WithoutCancel(ctx))
		return nil
	})
	routes := http.NewServeMux()
	routes.Handle("GET /exec/{token}", executor)
	routes.Handle("/mcp", executor.onceConnected(tools.Handler()))
	address, err := l.ListenHTTP(routes)
	if err != nil {
		return launch.Command{}, err
	}
	settings := slices.Concat(fixedSettings(), questionSettings(home, executor.start), servers.settings("http://"+address+"/mcp"))
	if err := arguments.checkSettings(settings); err != nil {
		return launch.Command{}, err
	}
	servers.announce(os.Stderr)

	// Codex's shared background server was started without our variable.
	args := []string{"--no-daemon"}
	for _, s := range settings {
		args = append(args, s.flag()...)
	}
	// A proxy of the user's must not be sent our secrets, and could not reach us anyway.
	direct := strings.TrimPrefix(cmp.Or(os.Getenv("NO_PROXY"), os.Getenv("no_proxy"))+",127.0.0.1", ",")
	return launch.Command{
		Dir:  executor.start,
		Args: append(args, l.Args...),
		Env:  []string{"CODEX_EXEC_SERVER_URL=ws://" + address + "/exec/" + executor.token, "NO_PROXY=" + direct, "no_proxy=" + direct},
	}, nil
}

// checkEnvironment refuses what Codex would prefer to our exec-server.
func checkEnvironment(home string) error {
	file := filepath.Join(home, "environments.toml")
	if _, err := os.Stat(file); err == nil {
		return errs.Conflict.Errorf("%s chooses where Codex runs commands, so they would not run in the sandbox; move that file aside", file)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("check Codex's folder: %w", err)
	}
	for _, variable := range os.Environ() {
		if name, value, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "CODEX_EXEC_SERVER_NOISE_") && value != "" {
			return errs.Conflict.Errorf("$%s chooses where Codex runs commands, so they would not run in the sandbox; unset it", name)
		}
	}
	return nil
}

// onceConnected serves the tools only to a Codex that uses the exec-server.
func (e *executor) onceConnected(tools http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-e.connected:
			tools.ServeHTTP(w, r)
		case <-time.After(connectTimeout):
			http.Error(w, "this Codex does not send its commands to the sandbox, so it must not start; update it and sandbox-mcp", http.StatusConflict)
		case <-r.Context().Done():
		}
	})
}
