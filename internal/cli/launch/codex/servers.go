package codex

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"sandbox-mcp/internal/cli/launch"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// Once Codex has an exec-server, it starts no program on the host, and so none of the user's MCP servers that are
// programs. We have it ask the exec-server for them instead, and start them where they always ran. Such a request only
// picks a server by name: the program, its arguments and its variables are those that Codex listed before it started.

const (
	// serverFolder, followed by a server's name, is the working folder by which Codex asks for that server.
	serverFolder = "/sandbox-mcp/host-server/"
	// stopTimeout is how long a server has to exit once it is told to.
	stopTimeout = 2 * time.Second
)

// An mcpServer is an entry of `codex mcp list --json`.
type mcpServer struct {
	Name      string `json:"name"`
	Enabled   bool   `json:"enabled"`
	Transport struct {
		Command string            `json:"command"` // empty for one that has a URL
		Args    []string          `json:"args"`
		Env     map[string]string `json:"env"`
		EnvVars []variableName    `json:"env_vars"`
		Cwd     string            `json:"cwd"`
	} `json:"transport"`
}

// A variableName is given as a string, or as an object with a name.
type variableName struct{ Name string }

func (v *variableName) UnmarshalJSON(data []byte) error {
	if bytes.HasPrefix(data, []byte(`"`)) {
		return json.Unmarshal(data, &v.Name)
	}
	return json.Unmarshal(data, (*struct{ Name string })(v))
}

// mcpServers are the user's own.
type mcpServers struct {
	onHost      []mcpServer
	unavailable []string // Codex cannot be given a setting for a name with a dot
	installed   bool     // one has the name that install uses
	ownName     string   // for our tools; Codex would merge two servers of one name
}

// listServers asks Codex, which alone knows how its files, profiles and plugins combine.
func listServers(ctx context.Context, program string, args arguments) (mcpServers, error) {
	servers := mcpServers{ownName: launch.ServerName}
	if args.noUserFile {
		return servers, nil
	}
	var complaint strings.Builder
	command := exec.CommandContext(ctx, program, slices.Concat(args.configFlags, []string{"mcp", "list", "--json"})...)
	command.Stderr = &complaint
	output, err := command.Output()
	var all []mcpServer
	if err == nil {
		err = json.Unmarshal(output, &all)
	}
	if err != nil {
		return servers, errs.Unavailable.Errorf("`codex mcp list` failed, so check Codex's configuration: %w\n%s", err, strings.TrimSpace(complaint.String()))
	}
	for _, server := range all {
		switch {
		case server.Name == launch.ServerName:
			servers.installed = true
		case !server.Enabled || server.Transport.Command == "":
		case strings.Contains(server.Name, "."):
			servers.unavailable = append(servers.unavailable, server.Name)
		default:
			servers.onHost = append(servers.onHost, server)
		}
	}
	for slices.ContainsFunc(all, func(server mcpServer) bool { return server.Name == servers.ownName }) {
		servers.ownName += "_mcp"
	}
	return servers, nil
}

// settings add our tools at a URL, in place of an installed server, and route the user's servers through us.
func (s mcpServers) settings(url string) []setting {
	// The policy does the asking, and a call may wait for the answer as long as an approval lasts.
	settings := []setting{{"mcp_servers." + s.ownName, fmt.Sprintf(
		`{url=%q,bearer_token_env_var=%q,required=true,default_tools_approval_mode="approve",startup_timeout_sec=60,tool_timeout_sec=3600}`,
		url, launch.SecretVariable)}}
	if s.installed {
		settings = append(settings, setting{"mcp_servers." + launch.ServerName + ".enabled", "false"})
	}
	for _, server := range s.onHost {
		key := "mcp_servers." + server.Name
		settings = append(settings,
			setting{key + ".environment_id", `"remote"`},
			setting{key + ".cwd", quote(serverFolder + server.Name)},
			// A plugin's server has no entry in the configuration, and an entry without a command is an error.
			setting{key + ".command", quote(server.Transport.Command)})
	}
	return settings
}

// quote returns a string in TOML, which reads those of JSON.
func quote(s string) string {
	quoted, _ := json.Marshal(s) // a string always encodes
	return string(quoted)
}

// announce tells the user what becomes of their servers.
func (s mcpServers) announce(w io.Writer) {
	var names []string
	for _, server := range s.onHost {
		names = append(names, server.Name)
	}
	if len(names) > 0 {
		fmt.Fprintf(w, "sandbox-mcp: these MCP servers of yours run on this machine, outside the sandbox: %s.\n", text.Some(names, len(names)))
	}
	if len(s.unavailable) > 0 {
		fmt.Fprintf(w, "sandbox-mcp: these MCP servers cannot run until their names have no dot: %s.\n", text.Some(s.unavailable, len(s.unavailable)))
	}
}

// requested returns the server that a request asks for, or nil. A model can choose the folder of its command, but its
// request names a tool call, and never has a pipe for input.
func (s mcpServers) requested(request startRequest) *mcpServer {
	i := slices.IndexFunc(s.onHost, func(server mcpServer) bool { return string(request.Cwd) == serverFolder+server.Name })
	if i < 0 || !request.PipeStdin || request.Metadata.ToolCallID != "" {
		return nil
	}
	return &s.onHost[i]
}

// run runs a server on the host until it exits or ctx ends, and returns its exit code.
func (s *mcpServer) run(ctx context.Context, p *process) (int, error) {
	command := exec.CommandContext(ctx, s.Transport.Command, s.Transport.Args...)
	command.Dir, command.Env = s.Transport.Cwd, s.environment()
	command.Stdout, command.Stderr = p.writer("stdout"), p.writer("stderr")
	// A group of its own keeps the terminal's Ctrl-C from it, and lets its children be stopped with it.
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	command.Cancel = func() error { return syscall.Kill(-command.Process.Pid, syscall.SIGTERM) }
	command.WaitDelay = stopTimeout
	input, err := command.StdinPipe()
	if err != nil {
		return 0, err
	}
	if err := command.Start(); err != nil {
		return 0, err
	}
	p.started(func(_ context.Context, data []byte) error {
		_, err := input.Write(data)
		return err
	})
	err = command.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode(), nil
	}
	return 0, err
}

// environment is the small one that Codex gives a server.
func (s *mcpServer) environment() []string {
	names := []string{"HOME", "LOGNAME", "PATH", "SHELL", "USER", "LANG", "LC_ALL", "TERM", "TMPDIR", "TZ", "__CF_USER_TEXT_ENCODING"}
	for _, variable := range s.Transport.EnvVars {
		names = append(names, variable.Name)
	}
	// With this, an install of ours under another name offers no second sandbox.
	env := []string{launch.SecretVariable + "=set"}
	for _, name := range names {
		if value, ok := os.LookupEnv(name); ok {
			env = append(env, name+"="+value)
		}
	}
	for name, value := range s.Transport.Env {
		env = append(env, name+"="+value)
	}
	return env
}
