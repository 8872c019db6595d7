package harness

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/support/errs"
)

const (
	// permissionTool is the bridge's, which lists it only at a URL with the query "permission".
	permissionTool = "sandbox_permission"
	// permissionURLVariable keeps what differs between runs out of the projected file.
	permissionURLVariable = "SANDBOX_MCP_PERMISSION_URL"
	claudeServersFile     = "sandbox-mcp.json"
	// hookTimeout outlasts any person's absence, since a hook that times out stops nothing.
	hookTimeout = 20 * 24 * time.Hour
)

func claudeCode() Harness {
	return Harness{
		Name: "claude", title: "Claude Code", npmPackage: "@anthropic-ai/claude-code",
		folderVariable: "CLAUDE_CONFIG_DIR", usualFolder: ".claude", instructionsFile: "CLAUDE.md",
		headlessWords:  []string{"-p", "--print"},
		addMarketplace: []string{"plugin", "marketplace", "add"}, addPlugin: []string{"plugin", "install"}, removePlugin: []string{"plugin", "uninstall"},
		files: claudeFiles, configure: configureClaude,
	}
}

func claudeFiles(r *run) []file {
	servers := struct {
		Servers map[string]remoteServer `json:"mcpServers"`
	}{r.remoteServers("http", "${%s}", "${"+permissionURLVariable+"}")}
	return []file{
		{Path: path.Join(r.folder, claudeServersFile), Content: encode(servers) + "\n"},
		// The first-start dialogue ends the program if it cannot reach Anthropic directly.
		{Path: path.Join(cmp.Or(r.getenv(r.folderVariable), r.home), ".claude.json"), Content: `{"hasCompletedOnboarding":true}` + "\n", Existing: keep},
	}
}

// judgedTools are the tools of Claude Code that the policy has a say in.
func judgedTools() []string {
	return []string{"Bash", "PowerShell", "Monitor", "Edit", "Write", "NotebookEdit", "WebFetch", "WebSearch"}
}

type claudeSettings struct {
	Permissions struct {
		Allow       []string `json:"allow"`
		Ask         []string `json:"ask,omitempty"`
		DefaultMode string   `json:"defaultMode,omitempty"`
	} `json:"permissions"`
	Hooks map[string][]claudeHooks `json:"hooks,omitempty"`
	// It is set even when false, to overrule the repository's settings.
	DisableAllHooks *bool `json:"disableAllHooks,omitempty"`
}

type claudeHooks struct {
	Matcher string       `json:"matcher"`
	Hooks   []claudeHook `json:"hooks"`
}

type claudeHook struct {
	Type          string            `json:"type"`
	Server        string            `json:"server"`
	Tool          string            `json:"tool"`
	Input         map[string]string `json:"input"`
	Timeout       int               `json:"timeout"`
	StatusMessage string            `json:"statusMessage"`
}

// configureClaude sends each judged call to the permission tool. Headless, ask rules do that even for
// what Claude Code holds harmless. On a terminal it would show its own prompt instead, so a hook does.
func configureClaude(_ context.Context, r *run) error {
	var settings claudeSettings
	settings.Permissions.Allow = []string{"mcp__" + bridgeName} // those calls pass the gate on the host
	conflicting := []string{"--settings", "--permission-prompt-tool"}
	if r.Command.TTY && !r.Headless(r.Args) {
		conflicting = append(conflicting, "--bare", "--safe-mode")
		settings.DisableAllHooks = new(false)
		settings.Permissions.DefaultMode = "default" // so that a person is asked if the hook fails
		settings.Hooks = map[string][]claudeHooks{"PreToolUse": {{strings.Join(judgedTools(), "|"), []claudeHook{{
			Type: "mcp_tool", Server: bridgeName, Tool: permissionTool,
			Input:         map[string]string{"hook_event_name": "PreToolUse", "tool_name": "${tool_name}", "input": "${tool_input}"},
			Timeout:       int(hookTimeout.Seconds()),
			StatusMessage: "Asking the sandbox's policy",
		}}}}}
	} else {
		settings.Permissions.Ask = judgedTools()
		r.addArgs("--permission-prompt-tool=mcp__" + bridgeName + "__" + permissionTool)
	}
	for _, arg := range options(r.Args) {
		if flag, _, _ := strings.Cut(arg, "="); slices.Contains(conflicting, flag) {
			return errs.InvalidArgument.Errorf("%s would keep the policy from Claude Code; leave it out, and put settings of your own in the repository's .claude/settings.json", flag)
		}
	}
	// With a space in place of =, the first would take the user's prompt for a second file.
	r.addArgs("--mcp-config="+path.Join(r.folder, claudeServersFile), "--settings="+encode(settings))
	r.setenv(permissionURLVariable, fmt.Sprintf("%s?permission&wait=%s", r.getenv(bridgeURLVariable), r.ApprovalWait))
	// Each host that it would try on its own would become an approval.
	r.setDefault("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
	if model, ok := r.route("anthropic", "model"); ok && r.getenv("ANTHROPIC_BASE_URL") == "" {
		r.setenv("ANTHROPIC_BASE_URL", model.url)
		if r.getenv("ANTHROPIC_API_KEY") == "" {
			r.setDefault("ANTHROPIC_AUTH_TOKEN", placeholderKey)
		}
	}
	return nil
}
