package harness

import (
	"cmp"
	"context"
	"encoding/json"
	"path"
	"slices"
	"strings"

	"sandbox-mcp/internal/service/agents"
	"sandbox-mcp/internal/support/errs"
)

const (
	// permissionURLVariable keeps what differs between runs out of the projected file.
	permissionURLVariable = "SANDBOX_MCP_PERMISSION_URL"
	claudeServersFile     = "sandbox-mcp.json"
)

func claudeCode() Harness {
	return Harness{
		Program: agents.ClaudeCode(), instructionsFile: "CLAUDE.md",
		headlessWords: []string{"-p", "--print"},
		ownFolders:    []string{"rules", "commands", "agents"}, loginFile: ".credentials.json",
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
		{Path: path.Join(cmp.Or(r.getenv(r.FolderVariable), r.home), ".claude.json"), Content: `{"hasCompletedOnboarding":true}` + "\n", Existing: keep},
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
	// It is always false, or in plan mode a model would decide which commands may change things.
	AutoModeInPlans bool `json:"useAutoModeDuringPlan"`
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
	OnFailure     string            `json:"onFailure"`
	StatusMessage string            `json:"statusMessage"`
}

// configureClaude sends each judged call to the permission tool. Headless, ask rules do that even for what
// Claude Code holds harmless. A hook does it on a terminal, where Claude Code would show its own prompt
// instead, and in plan mode, where Claude Code must go on refusing what is not harmless.
func configureClaude(ctx context.Context, r *run) error {
	planning, err := claudePlans(ctx, r)
	if err != nil {
		return err
	}
	var settings claudeSettings
	settings.Permissions.Allow = []string{"mcp__" + bridgeName} // those calls pass the gate on the host
	conflicting := []string{"--settings", "--permission-prompt-tool"}
	if r.interactive() || planning {
		if err := r.requireVersion(ctx); err != nil {
			return err
		}
		conflicting = append(conflicting, "--bare", "--safe-mode")
		settings.DisableAllHooks = new(false)
		if !planning {
			settings.Permissions.DefaultMode = "default" // so that a person sees what the policy asks about
		}
		settings.Hooks = map[string][]claudeHooks{"PreToolUse": {{strings.Join(judgedTools(), "|"), []claudeHook{{
			Type: "mcp_tool", Server: bridgeName, Tool: permissionTool,
			Input: map[string]string{
				"hook_event_name": "PreToolUse", "tool_name": "${tool_name}", "input": "${tool_input}", "permission_mode": "${permission_mode}",
			},
			Timeout: int(hookTimeout.Seconds()), OnFailure: "block", StatusMessage: hookStatus,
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
	r.setenv(permissionURLVariable, r.permissionURL("claude"))
	// Each host that it would try on its own would become an approval.
	r.setDefault("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
	if r.getenv(anthropic().urlVariable) != "" {
		return nil // The user has chosen its way to the model.
	}
	model, err := r.route(anthropic(), anyModelRoute)
	if err != nil || model.url == "" {
		return cmp.Or(err, r.noteMissingKey(ctx, anthropic()))
	}
	r.setenv(anthropic().urlVariable, model.url)
	if r.getenv(anthropic().keyVariable) == "" {
		r.setDefault("ANTHROPIC_AUTH_TOKEN", placeholderKey)
	}
	return nil
}

// claudePlans reports whether Claude Code will start in plan mode.
func claudePlans(ctx context.Context, r *run) (bool, error) {
	args := options(r.Args)
	for i, arg := range slices.Backward(args) {
		if mode, found := strings.CutPrefix(arg, "--permission-mode="); found {
			return mode == "plan", nil
		} else if arg == "--permission-mode" && i+1 < len(args) {
			return args[i+1] == "plan", nil
		}
	}
	for _, name := range []string{path.Join(r.Root, ".claude/settings.local.json"), path.Join(r.Root, ".claude/settings.json"), path.Join(r.folder, "settings.json")} {
		content, err := r.read(ctx, name)
		if err != nil {
			return false, err
		}
		var settings claudeSettings
		_ = json.Unmarshal([]byte(content), &settings) // Claude Code reports what it cannot read.
		if mode := settings.Permissions.DefaultMode; mode != "" {
			return mode == "plan", nil
		}
	}
	return false, nil
}
