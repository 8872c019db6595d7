package install

import (
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"sandbox-mcp/internal/cli/install/splice"
)

// forwardedKey is where Codex takes the names of the variables to pass on.
const forwardedKey = "env_vars"

// A client holds the settings that one MCP client needs for one request.
type client struct {
	file        string
	servers     splice.Path // the table of servers in it
	entry       splice.Object
	forwarded   []string      // the names to list under forwardedKey
	autoApprove *splice.Field // stops the client asking before each call, unless the user has set this key
	note        string
	exclusive   exclusion
}

func (c client) entryPath() splice.Path { return c.servers.Key(ServerName) }

// An exclusion is the settings for --exclusive, which switch off a client's own shell and file tools.
type exclusion struct {
	file   string // "" if it cannot be done
	values []assignment
	list   splice.Path // a list of tools, to which items are added
	items  []string
	note   string // tells the user which tools stay on
}

type assignment struct {
	path  splice.Path
	value splice.Value
}

// Clients lists the clients that can be installed to.
func Clients() []string { return slices.Sorted(maps.Keys(clients())) }

func clients() map[string]func(installation) client {
	return map[string]func(installation) client{
		"claude": claude, "codex": codex, "cursor": cursor, "gemini": gemini, "opencode": opencode, "vscode": vscode, "zed": zed,
	}
}

func claude(in installation) client {
	return client{
		file:    in.fileForScope(filepath.Join(in.folder("CLAUDE_CONFIG_DIR", ""), ".claude.json"), ".mcp.json"),
		servers: splice.Path{"mcpServers"},
		entry:   append(stdioType(), in.commandFields(in.pinnedEnv())...),
		exclusive: exclusion{
			file:  in.fileForScope(filepath.Join(in.folder("CLAUDE_CONFIG_DIR", ".claude"), "settings.json"), ".claude/settings.json"),
			list:  splice.Path{"permissions", "deny"},
			items: []string{"Bash", "Edit", "Write", "NotebookEdit", "Read", "Glob", "Grep"},
		},
	}
}

func codex(in installation) client {
	file := in.fileForScope(filepath.Join(in.folder("CODEX_HOME", ".codex"), "config.toml"), ".codex/config.toml")
	c := client{
		file:    file,
		servers: splice.Path{"mcp_servers"},
		// Unless it is required, a server that is slow to start misses the first turn.
		entry:     append(in.commandFields(in.pinnedEnv()), splice.Field{Key: "required", Value: splice.Bool(true)}),
		forwarded: in.allVariableNames(),
		// Without it, headless Codex cancels every call that is not read-only.
		autoApprove: &splice.Field{Key: "default_tools_approval_mode", Value: splice.String("approve")},
		exclusive: exclusion{
			file:   file,
			values: []assignment{{splice.Path{"features", "shell_tool"}, splice.Bool(false)}},
			note:   "Codex keeps its apply_patch tool, which edits the project itself.",
		},
	}
	if in.Scope == ScopeProject {
		c.note = "Codex reads a project's file only once you have trusted the project in Codex."
	}
	return c
}

func cursor(in installation) client {
	return client{
		file:      in.fileForScope(filepath.Join(in.Places.Home, ".cursor/mcp.json"), ".cursor/mcp.json"),
		servers:   splice.Path{"mcpServers"},
		entry:     append(stdioType(), in.inEditor().commandFields(in.envReferences("${env:%s}"))...),
		exclusive: exclusion{note: "Cursor has no setting in a file for its own tools, so they stay on."},
	}
}

func vscode(in installation) client {
	user := in.folder("XDG_CONFIG_HOME", ".config")
	if runtime.GOOS == "darwin" {
		user = filepath.Join(in.Places.Home, "Library/Application Support")
	}
	return client{
		file:      in.fileForScope(filepath.Join(user, "Code/User/mcp.json"), ".vscode/mcp.json"),
		servers:   splice.Path{"servers"},
		entry:     append(stdioType(), in.inEditor().commandFields(in.envReferences("${env:%s}"))...),
		exclusive: exclusion{note: "VS Code has no setting in a file for its own tools; switch them off in the chat's tool picker."},
	}
}

func gemini(in installation) client {
	file := in.fileForScope(filepath.Join(in.folder("GEMINI_CLI_HOME", ""), ".gemini/settings.json"), ".gemini/settings.json")
	return client{
		file:    file,
		servers: splice.Path{"mcpServers"},
		entry:   in.commandFields(in.envReferences("${%s}")),
		note:    cannotAsk("Gemini CLI"),
		exclusive: exclusion{
			file: file,
			list: splice.Path{"tools", "exclude"},
			items: []string{
				"run_shell_command", "write_file", "replace", "read_file", "read_many_files", "list_directory", "glob",
				"grep_search", "search_file_content",
			},
		},
	}
}

func zed(in installation) client {
	user := in.folder("XDG_CONFIG_HOME", ".config")
	if runtime.GOOS == "darwin" {
		user = filepath.Join(in.Places.Home, ".config")
	}
	c := client{
		file:      in.fileForScope(filepath.Join(user, "zed/settings.json"), ".zed/settings.json"),
		servers:   splice.Path{"context_servers"},
		entry:     in.inEditor().commandFields(in.pinnedEnv()),
		note:      cannotAsk("Zed"),
		exclusive: exclusion{note: "Zed takes its agent's tools only from your own settings, so they stay on; use --scope user."},
	}
	if in.Scope == ScopeUser {
		profile := splice.Object{
			{Key: "name", Value: splice.String("Sandbox")},
			{Key: "tools", Value: splice.Object{}},
			{Key: "enable_all_context_servers", Value: splice.Bool(true)},
		}
		c.exclusive = exclusion{file: c.file, values: []assignment{
			{splice.Path{"agent", "profiles", ServerName}, profile},
			{splice.Path{"agent", "default_profile"}, splice.String(ServerName)},
		}}
	}
	return c
}

func opencode(in installation) client {
	file := in.fileForScope(filepath.Join(in.folder("XDG_CONFIG_HOME", ".config"), "opencode/opencode.json"), "opencode.json")
	if _, err := os.Stat(file + "c"); err == nil {
		file += "c"
	}
	c := client{
		file:    file,
		servers: splice.Path{"mcp"},
		entry: splice.Object{
			{Key: "type", Value: splice.String("local")},
			{Key: "command", Value: append(splice.Strings{in.Binary}, in.arguments()...)},
			{Key: "environment", Value: in.pinnedEnv()},
			{Key: "enabled", Value: splice.Bool(true)},
		},
		exclusive: exclusion{file: file},
	}
	for _, tool := range []string{"bash", "edit", "read", "list", "glob", "grep"} {
		c.exclusive.values = append(c.exclusive.values, assignment{splice.Path{"permission", tool}, splice.String("deny")})
	}
	return c
}

func stdioType() splice.Object { return splice.Object{{Key: "type", Value: splice.String("stdio")}} }

func cannotAsk(name string) string {
	return name + " cannot show our approvals, so answer them with `sandbox-mcp approvals` and `sandbox-mcp approve`."
}
