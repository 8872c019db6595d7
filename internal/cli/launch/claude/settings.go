package claude

import (
	"cmp"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/cli/launch"
	"sandbox-mcp/internal/service/agents"
	"sandbox-mcp/internal/support/errs"
)

const (
	prefixVariable = "CLAUDE_CODE_SHELL_PREFIX"
	// prefixHeader tells the hook which prefix the client really has.
	prefixHeader = "Shell-Prefix"
	// hookTimeout outlasts an approval, for which the hook may wait.
	hookTimeout = 2 * time.Hour
)

// A settingsFile is what the launch needs to know of one source of the user's settings.
type settingsFile struct {
	name    string
	managed bool
	anchor  string // where a rule's path starts if it begins with one slash

	DisableAllHooks       *bool  `json:"disableAllHooks"`
	AllowManagedHooksOnly bool   `json:"allowManagedHooksOnly"`
	AutoMemoryDirectory   string `json:"autoMemoryDirectory"`
	Permissions           struct {
		Deny []string `json:"deny"`
		Ask  []string `json:"ask"`
	} `json:"permissions"`
	Env struct {
		Prefix   string `json:"CLAUDE_CODE_SHELL_PREFIX"`
		Simple   string `json:"CLAUDE_CODE_SIMPLE"`
		SafeMode string `json:"CLAUDE_CODE_SAFE_MODE"`
		NoProxy  string `json:"NO_PROXY"`
	} `json:"env"`
}

// configFolder is where Claude Code keeps the user's settings, plans and memory.
func (s *session) configFolder() string {
	return agents.ClaudeCode().Folder(s.Places.Home)
}

// userSettings reads the user's settings as they are now, with the source that overrules the others last.
func (s *session) userSettings() []settingsFile {
	inherited := settingsFile{name: "your environment"}
	inherited.Env.Prefix, inherited.Env.NoProxy = os.Getenv(prefixVariable), cmp.Or(os.Getenv("no_proxy"), os.Getenv("NO_PROXY"))
	inherited.Env.Simple, inherited.Env.SafeMode = os.Getenv("CLAUDE_CODE_SIMPLE"), os.Getenv("CLAUDE_CODE_SAFE_MODE")
	files := []settingsFile{inherited}
	add := func(file settingsFile, content []byte) {
		_ = json.Unmarshal(content, &file) // Claude Code too goes on without what it cannot read.
		files = append(files, file)
	}
	addFile := func(name, anchor string, managed bool) {
		if content, err := os.ReadFile(name); err == nil {
			add(settingsFile{name: name, anchor: anchor, managed: managed}, content)
		}
	}

	if slices.Contains(s.arguments.sources, "user") {
		addFile(filepath.Join(s.configFolder(), "settings.json"), s.configFolder(), false)
	}
	if slices.Contains(s.arguments.sources, "project") {
		addFile(filepath.Join(s.start, ".claude/settings.json"), s.start, false)
	}
	if slices.Contains(s.arguments.sources, "local") {
		for _, folder := range slices.Compact([]string{s.start, s.Places.Project}) {
			addFile(filepath.Join(folder, ".claude/settings.local.json"), s.start, false)
		}
	}
	content, anchor, _ := s.givenSettings() // launchSettings has reported a failure.
	add(settingsFile{name: settingsFlag, anchor: anchor}, content)
	denied := settingsFile{name: "--disallowedTools", anchor: s.start}
	denied.Permissions.Deny = s.arguments.denied
	files = append(files, denied)

	managed := "/etc/claude-code"
	if runtime.GOOS == "darwin" {
		managed = "/Library/Application Support/ClaudeCode"
	}
	parts, _ := filepath.Glob(managed + "/managed-settings.d/*.json") // The pattern is well formed.
	for _, name := range append(parts, managed+"/managed-settings.json", filepath.Join(s.configFolder(), "remote-settings.json")) {
		addFile(name, s.start, true)
	}
	return files
}

// givenSettings returns the content of the user's --settings, and its anchor.
func (s *session) givenSettings() (content []byte, anchor string, _ error) {
	given := strings.TrimSpace(cmp.Or(s.arguments.settings, "{}"))
	if strings.HasPrefix(given, "{") {
		return []byte(given), s.start, nil
	}
	if !filepath.IsAbs(given) {
		given = filepath.Join(s.start, given)
	}
	content, err := os.ReadFile(given)
	return content, filepath.Dir(given), err
}

// checkSettings refuses settings that the launch would have to overrule, or could not.
func checkSettings(files []settingsFile) error {
	isOn := func(value string) bool {
		return slices.Contains([]string{"1", "true", "yes", "on"}, strings.ToLower(value))
	}
	var disabledBy string
	for _, file := range files {
		var setting string
		switch {
		case file.Env.Prefix != "":
			return errs.InvalidArgument.Errorf("%s sets %s, which the launch needs to send commands to the sandbox; remove it there, or use `sandbox-mcp run claude`",
				file.name, prefixVariable)
		case isOn(file.Env.Simple):
			setting = "CLAUDE_CODE_SIMPLE"
		case isOn(file.Env.SafeMode):
			setting = "CLAUDE_CODE_SAFE_MODE"
		case file.managed && file.AllowManagedHooksOnly:
			setting = "allowManagedHooksOnly"
		case file.DisableAllHooks != nil && *file.DisableAllHooks:
			disabledBy = file.name
		case file.DisableAllHooks != nil:
			disabledBy = ""
		}
		if setting != "" {
			return errHooksOff(file.name, setting)
		}
	}
	if disabledBy != "" {
		return errHooksOff(disabledBy, "disableAllHooks")
	}
	return nil
}

func errHooksOff(source, setting string) error {
	return errs.InvalidArgument.Errorf("%s sets %s, which switches off the hook that keeps Claude Code in the sandbox; remove it there, or use `sandbox-mcp run claude`",
		source, setting)
}

type hookGroup struct {
	Hooks []httpHook `json:"hooks"`
}

type httpHook struct {
	Type           string            `json:"type"`
	URL            string            `json:"url"`
	Headers        map[string]string `json:"headers"`
	AllowedEnvVars []string          `json:"allowedEnvVars"`
	Timeout        int               `json:"timeout"`
	OnFailure      string            `json:"onFailure"`
}

// An object is JSON that the launch adds to, and whose other members it keeps as they are.
type object map[string]json.RawMessage

// launchSettings returns the user's --settings with ours added, since the client takes only one.
func (s *session) launchSettings(files []settingsFile, hookURL string) ([]byte, error) {
	var settings object
	parts := struct {
		Env, Permissions, Sandbox object
		Hooks                     map[string][]json.RawMessage
	}{object{}, object{}, object{}, map[string][]json.RawMessage{}}
	var given settingsFile
	content, anchor, err := s.givenSettings()
	if err == nil {
		err = cmp.Or(json.Unmarshal(content, &settings), json.Unmarshal(content, &parts), json.Unmarshal(content, &given))
	}
	if err == nil && (settings == nil || parts.Env == nil || parts.Permissions == nil || parts.Sandbox == nil || parts.Hooks == nil) {
		err = errors.New("it has null in place of an object")
	}
	if err != nil {
		return nil, errs.InvalidArgument.Errorf("read %s: %w; give it a JSON object, or a file with one", settingsFlag, err)
	}

	hook := encode(hookGroup{[]httpHook{{
		Type: "http", URL: hookURL, Timeout: int(hookTimeout.Seconds()), OnFailure: "block",
		Headers:        map[string]string{"Authorization": "Bearer " + s.Secret, prefixHeader: "$" + prefixVariable},
		AllowedEnvVars: []string{prefixVariable},
	}}})
	for _, event := range []string{preToolUse, permissionRequest, subagentStart, worktreeCreate} {
		parts.Hooks[event] = append(parts.Hooks[event], hook)
	}

	noProxy := "127.0.0.1"
	for _, file := range files {
		if file.Env.NoProxy != "" {
			noProxy = file.Env.NoProxy + ",127.0.0.1"
		}
	}
	parts.Env["NO_PROXY"], parts.Env["no_proxy"] = encode(noProxy), encode(noProxy)
	parts.Env[prefixVariable], parts.Env[launch.SecretVariable] = encode(s.prefix()), encode(s.Secret)
	// A skill can ask for PowerShell, whose lines do not go through the prefix.
	parts.Env["CLAUDE_CODE_USE_POWERSHELL_TOOL"] = encode("0")

	// Only the hook's answer lets a Write pass unasked.
	parts.Permissions["ask"] = encode(append(anchorRules(given.Permissions.Ask, anchor), "Write"))
	parts.Permissions["deny"] = encode(anchorRules(given.Permissions.Deny, anchor))
	// The client's own sandbox would only keep the relay from the launcher.
	parts.Sandbox["enabled"] = encode(false)

	settings["env"], settings["permissions"], settings["sandbox"], settings["hooks"] = encode(parts.Env), encode(parts.Permissions), encode(parts.Sandbox), encode(parts.Hooks)
	// The client reads its settings again when they change.
	settings["disableAllHooks"] = encode(false)
	// These would move the session, or a part of it, to another process.
	settings["disableAgentView"], settings["teammateMode"] = encode(true), encode("in-process")
	// Plans go to the client's own folder, and not into the project.
	settings["plansDirectory"] = encode("")
	return encode(settings), nil
}
