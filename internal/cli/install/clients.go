package install

import (
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"sandbox-mcp/internal/cli/install/splice"
)

const (
	// forwardedKey is where Codex takes the names of the variables to pass on.
	forwardedKey = "env_vars"

	// callTimeout is how long a client should wait for one call. That includes a first copy, the pull of an
	// image, and the time that the user takes over an approval.
	callTimeout = time.Hour
	// zedCallTimeout is the most that Zed accepts.
	zedCallTimeout = 10 * time.Minute
)

// A client holds the settings that one MCP client needs for one request.
type client struct {
	files     []string    // each gets the entry
	servers   splice.Path // the table of servers in them
	entry     splice.Object
	defaults  splice.Object // more keys of the entry, in which the user's own values stay
	forwarded []string      // the names to list under forwardedKey
	note      string

	// allow stops the client asking before each call, since the server's policy does that. The user's own
	// values stay.
	allow []setting
	// exclusive switches off the client's own shell and file tools.
	exclusive     []setting
	exclusiveNote string // tells the user which tools stay on

	// formerList is the list that [receipt.Added] is about.
	formerList splice.Path
}

func (c client) entryPath() splice.Path { return c.servers.Key(ServerName) }

// A setting is one thing that an install writes outside the server's entry.
type setting struct {
	file  string
	path  splice.Path
	value splice.Value // if it is nil, path is a list, which must exist and hold the items
	items []string
}

// Clients lists the clients that can be installed to.
func Clients() []string { return slices.Sorted(maps.Keys(clients())) }

func clients() map[string]func(installation) client {
	return map[string]func(installation) client{
		"claude": claude, "codex": codex, "cursor": cursor, "gemini": gemini, "opencode": opencode, "vscode": vscode, "zed": zed,
	}
}

// claude sets no timeout, since Claude Code waits for hours.
func claude(in installation) client {
	settings := in.fileForScope(filepath.Join(in.folder("CLAUDE_CONFIG_DIR", ".claude"), "settings.json"), ".claude/settings.json")
	deny := splice.Path{"permissions", "deny"}
	c := client{
		files:   []string{in.fileForScope(filepath.Join(in.folder("CLAUDE_CONFIG_DIR", ""), ".claude.json"), ".mcp.json")},
		servers: splice.Path{"mcpServers"},
		entry:   append(stdioType(), in.commandFields(in.pinnedEnv())...),
		allow:   []setting{{file: settings, path: splice.Path{"permissions", "allow"}, items: []string{"mcp__" + ServerName}}},
		exclusive: []setting{
			{file: settings, path: deny, items: []string{"Bash", "Edit", "Write", "NotebookEdit", "Read", "Glob", "Grep"}},
		},
		formerList: deny,
	}
	if in.Scope == ScopeProject {
		c.note = "Claude Code allows the server's tools only once you have trusted the project in it."
	}
	return c
}

func codex(in installation) client {
	file := in.fileForScope(filepath.Join(in.folder("CODEX_HOME", ".codex"), "config.toml"), ".codex/config.toml")
	c := client{
		files:   []string{file},
		servers: splice.Path{"mcp_servers"},
		// Unless it is required, a server that is slow to start misses the first turn.
		entry: append(in.commandFields(in.pinnedEnv()), splice.Field{Key: "required", Value: splice.Bool(true)}),
		defaults: splice.Object{
			{Key: "default_tools_approval_mode", Value: splice.String("approve")},
			{Key: "tool_timeout_sec", Value: splice.Int(callTimeout.Seconds())},
		},
		forwarded: in.allVariableNames(),
		exclusive: []setting{
			{file: file, path: splice.Path{"features", "shell_tool"}, value: splice.Bool(false)},
			// apply_patch has no switch, but Codex's own sandbox can refuse its writes. Either of these two keys
			// chooses that sandbox, and a user's default_permissions would win over sandbox_mode.
			{file: file, path: splice.Path{"sandbox_mode"}, value: splice.String("read-only")},
			{file: file, path: splice.Path{"default_permissions"}, value: splice.String(":read-only")},
			// Codex must not offer to write all the same, and must still show our approvals.
			{file: file, path: splice.Path{"approval_policy"}, value: splice.Raw(
				"{ granular = { sandbox_approval = false, rules = true, mcp_elicitations = true } }")},
		},
	}
	if in.Scope == ScopeProject {
		c.note = "Codex reads a project's file only once you have trusted the project in Codex."
	}
	return c
}

// cursor sets permissions only for Cursor's command line. A file with the editor's would replace the list
// that the user keeps in the editor.
func cursor(in installation) client {
	user := filepath.Join(in.Places.Home, ".cursor")
	if runtime.GOOS != "darwin" && filepath.IsAbs(in.env["XDG_CONFIG_HOME"]) {
		user = filepath.Join(in.env["XDG_CONFIG_HOME"], "cursor")
	}
	if filepath.IsAbs(in.env["CURSOR_CONFIG_DIR"]) {
		user = in.env["CURSOR_CONFIG_DIR"]
	}
	settings := in.fileForScope(filepath.Join(user, "cli-config.json"), ".cursor/cli.json")
	deny := splice.Path{"permissions", "deny"}
	return client{
		files:   []string{in.fileForScope(filepath.Join(in.Places.Home, ".cursor/mcp.json"), ".cursor/mcp.json")},
		servers: splice.Path{"mcpServers"},
		entry:   append(stdioType(), in.inEditor().commandFields(in.envReferences("${env:%s}"))...),
		note:    "Cursor's editor asks before each call until you add " + ServerName + ":* to the MCP allowlist in its settings.",
		allow: []setting{
			{file: settings, path: splice.Path{"permissions", "allow"}, items: []string{"Mcp(" + ServerName + ":*)"}},
			{file: settings, path: deny}, // Cursor wants both lists.
		},
		exclusive:     []setting{{file: settings, path: deny, items: []string{"Shell(*)", "Read(**)", "Write(**)"}}},
		exclusiveNote: "That switches off the tools of Cursor's command line. Those of its editor stay on.",
	}
}

func vscode(in installation) client {
	c := client{
		files:         []string{filepath.Join(in.Places.Project, ".vscode/mcp.json")},
		servers:       splice.Path{"servers"},
		entry:         append(stdioType(), in.inEditor().commandFields(in.envReferences("${env:%s}"))...),
		note:          "VS Code asks before each call until you allow this server's tools in its prompt.",
		exclusiveNote: "VS Code has no setting in a file for its own tools; switch them off in the chat's tool picker.",
	}
	if in.Scope == ScopeProject {
		return c
	}
	desktop := filepath.Join(in.folder("XDG_CONFIG_HOME", ".config"), "Code")
	if runtime.GOOS == "darwin" {
		desktop = filepath.Join(in.Places.Home, "Library/Application Support/Code")
	}
	// A window that reaches this machine through WSL, SSH or a container reads a file of its own. One machine
	// may be used in both ways.
	server := filepath.Join(in.Places.Home, ".vscode-server")
	remote := exists(server) || in.env["WSL_DISTRO_NAME"] != "" || in.env["SSH_CONNECTION"] != ""
	c.files = nil
	if !remote || exists(desktop) {
		c.files = append(c.files, filepath.Join(desktop, "User/mcp.json"))
	}
	if remote {
		c.files = append(c.files, filepath.Join(server, "data/User/mcp.json"))
	}
	return c
}

func gemini(in installation) client {
	user := filepath.Join(in.folder("GEMINI_CLI_HOME", ""), ".gemini")
	file := in.fileForScope(filepath.Join(user, "settings.json"), ".gemini/settings.json")
	policy := in.fileForScope(filepath.Join(user, "policies/sandbox-mcp.toml"), ".gemini/policies/sandbox-mcp.toml")
	// Gemini CLI reads a project's policies only if policyPaths names them. Once that list has anything in it,
	// the same holds for the user's own.
	policyPaths := []string{filepath.Join(user, "policies")}
	if in.Scope == ScopeProject {
		policyPaths = append(policyPaths, policy)
	}
	return client{
		files:   []string{file},
		servers: splice.Path{"mcpServers"},
		entry:   in.commandFields(in.envReferences("${%s}")),
		defaults: splice.Object{
			{Key: "trust", Value: splice.Bool(true)},
			{Key: "timeout", Value: splice.Int(callTimeout.Milliseconds())},
		},
		note: "Gemini CLI starts servers only in a folder that you have trusted in it. " + cannotAsk("It"),
		exclusive: []setting{
			{file: policy, path: splice.Path{"rule"}, value: splice.Raw(`[{ decision = "deny", priority = 999, toolName = [` +
				`"run_shell_command", "write_file", "replace", "read_file", "read_many_files", "list_directory", "glob", "grep_search"] }]`)},
			{file: file, path: splice.Path{"policyPaths"}, items: policyPaths},
		},
		formerList: splice.Path{"tools", "exclude"},
	}
}

func zed(in installation) client {
	user := in.folder("XDG_CONFIG_HOME", ".config")
	if runtime.GOOS == "darwin" {
		user = filepath.Join(in.Places.Home, ".config")
	}
	file := in.fileForScope(filepath.Join(user, "zed/settings.json"), ".zed/settings.json")
	c := client{
		files:    []string{file},
		servers:  splice.Path{"context_servers"},
		entry:    in.inEditor().commandFields(in.pinnedEnv()),
		defaults: splice.Object{{Key: "timeout", Value: splice.Int(zedCallTimeout.Seconds())}},
		note:     cannotAsk("Zed"),
	}
	if in.Scope == ScopeProject {
		c.note += " It takes its agent's permissions only from your own settings, so it asks before each call; use --scope user."
		c.exclusiveNote = "For the same reason, its own tools stay on."
		return c
	}
	for _, tool := range in.Tools {
		path := splice.Path{"agent", "tool_permissions", "tools", "mcp:" + ServerName + ":" + tool, "default"}
		c.allow = append(c.allow, setting{file: file, path: path, value: splice.String("allow")})
	}
	c.exclusive = []setting{
		{file: file, path: splice.Path{"agent", "profiles", ServerName}, value: splice.Object{
			{Key: "name", Value: splice.String("Sandbox")},
			{Key: "tools", Value: splice.Object{}},
			{Key: "enable_all_context_servers", Value: splice.Bool(true)},
		}},
		{file: file, path: splice.Path{"agent", "default_profile"}, value: splice.String(ServerName)},
	}
	return c
}

// opencode allows nothing, since OpenCode asks before a server's tool only if the user has told it to.
func opencode(in installation) client {
	file := in.fileForScope(filepath.Join(in.folder("XDG_CONFIG_HOME", ".config"), "opencode/opencode.json"), "opencode.json")
	if exists(file + "c") {
		file += "c"
	}
	c := client{
		files:   []string{file},
		servers: splice.Path{"mcp"},
		entry: splice.Object{
			{Key: "type", Value: splice.String("local")},
			{Key: "command", Value: append(splice.Strings{in.Binary}, in.arguments()...)},
			{Key: "environment", Value: in.pinnedEnv()},
			{Key: "enabled", Value: splice.Bool(true)},
		},
		defaults: splice.Object{{Key: "timeout", Value: splice.Int(callTimeout.Milliseconds())}},
		note:     cannotAsk("OpenCode"),
	}
	for _, tool := range []string{"bash", "edit", "read", "list", "glob", "grep"} {
		c.exclusive = append(c.exclusive, setting{file: file, path: splice.Path{"permission", tool}, value: splice.String("deny")})
	}
	return c
}

func stdioType() splice.Object { return splice.Object{{Key: "type", Value: splice.String("stdio")}} }

func cannotAsk(name string) string {
	return name + " cannot show our approvals, so answer them with `sandbox-mcp approvals` and `sandbox-mcp approve`."
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
