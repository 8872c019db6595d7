package claude

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/tools"
)

// The events of the hook.
const (
	preToolUse        = "PreToolUse"
	permissionRequest = "PermissionRequest"
	subagentStart     = "SubagentStart"
	worktreeCreate    = "WorktreeCreate"
)

// knownTools lists the client's own tools that the agent keeps. Edit is not among them: it looks at the host's file
// before any hook is called, so its errors would mislead.
func knownTools() []string {
	return []string{
		// [session.decide] has a say in these.
		"Bash", "Monitor", "Read", "Write", "Agent", "SendMessage", "CronCreate",
		// These run and write nothing, and stay under the client's own permissions.
		"AskUserQuestion", "CronDelete", "CronList", "EnterPlanMode", "ExitPlanMode", "ListAgents", "ListMcpResourcesTool", "PushNotification",
		"ReadMcpResourceDirTool", "ReadMcpResourceTool", "ReadNotifications", "RefreshMcpTools", "ReportFindings", "ScheduleWakeup",
		"SendUserMessage", "Skill", "StructuredOutput", "SubagentHandback", "TaskCreate", "TaskGet", "TaskList", "TaskOutput", "TaskStop", "TaskUpdate",
		"TodoWrite", "ToolSearch", "WaitForMcpServers", "WebFetch", "WebSearch",
	}
}

// A hookCall is what the client tells its hooks.
type hookCall struct {
	Event      string          `json:"hook_event_name"`
	Tool       string          `json:"tool_name"`
	Input      json.RawMessage `json:"tool_input"`
	Folder     string          `json:"cwd"`
	Mode       string          `json:"permission_mode"`
	Subagent   string          `json:"agent_id"` // empty in the main conversation
	Transcript string          `json:"transcript_path"`
}

// toolInput holds the arguments that the hook looks at, of any tool.
type toolInput struct {
	Command    string `json:"command"`
	Background bool   `json:"run_in_background"`
	FilePath   string `json:"file_path"`
	Path       string `json:"path"`
	Isolation  string `json:"isolation"`
	Name       string `json:"name"`
	To         string `json:"to"`
	Durable    bool   `json:"durable"`
}

// A decision is the hook's answer about a tool call. The zero value leaves it to the client's own permissions.
type decision struct {
	Permission string `json:"permissionDecision,omitempty"`
	Reason     string `json:"permissionDecisionReason,omitempty"`
}

// allow spares the client's prompt. The user's own rules that deny or ask still hold.
func allow() decision { return decision{Permission: "allow"} }

func deny(format string, args ...any) decision { return decision{"deny", fmt.Sprintf(format, args...)} }

type hookAnswer struct {
	Event string `json:"hookEventName"`
	decision
	Context string        `json:"additionalContext,omitempty"`
	Prompt  *promptAnswer `json:"decision,omitempty"`
}

type promptAnswer struct {
	Behavior string `json:"behavior"`
}

func (s *session) serveHook(w http.ResponseWriter, r *http.Request) {
	var call hookCall
	if !s.IsSecret(auth.Bearer(r)) || json.NewDecoder(http.MaxBytesReader(w, r.Body, tools.MaxRequest)).Decode(&call) != nil {
		http.Error(w, "this is no call of the launch's hook", http.StatusForbidden)
		return
	}
	s.hooked.Store(true)
	answer := hookAnswer{Event: call.Event}
	switch call.Event {
	case preToolUse:
		if r.Header.Get(prefixHeader) != s.prefix() {
			answer.decision = deny("A setting has replaced %s, so commands would not reach the sandbox. Stop, and tell the user.", prefixVariable)
		} else {
			answer.decision = s.decide(r.Context(), call)
		}
	case permissionRequest:
		if s.isOwnNote(call) {
			answer.Prompt = &promptAnswer{Behavior: "allow"}
		}
	case subagentStart:
		s.subagents.Store(call.Subagent, true)
		answer.Context = instructions
	default:
		http.Error(w, "a worktree would be outside the sandbox", http.StatusForbidden)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	if answer == (hookAnswer{Event: call.Event}) {
		fmt.Fprint(w, "{}")
		return
	}
	fmt.Fprintf(w, `{"hookSpecificOutput":%s}`, encode(answer))
}

// requireHook keeps our tools from a client that does not call the hook, where the user's rules would not hold for them.
func (s *session) requireHook() error {
	if s.hooked.Load() {
		return nil
	}
	return errs.Unavailable.Errorf("Claude Code's hooks are switched off, probably by the organisation's settings; stop, and tell the user to use `sandbox-mcp run claude`")
}

// decide answers for one tool call.
func (s *session) decide(ctx context.Context, call hookCall) decision {
	ourTool, isOurs := strings.CutPrefix(call.Tool, ours)
	switch {
	case !isOurs && strings.HasPrefix(call.Tool, "mcp__"):
		return decision{}
	case !isOurs && !slices.Contains(knownTools(), call.Tool):
		return deny("%s could act on the user's machine, outside the sandbox. Use Bash, or the %s tools.", call.Tool, ours)
	}
	var input toolInput
	if err := json.Unmarshal(call.Input, &input); err != nil {
		return deny("The arguments of %s are not of the expected types: %v.", call.Tool, err)
	}
	if isOurs {
		return s.decideOurs(call, ourTool, input)
	}

	switch call.Tool {
	case "Bash", "Monitor":
		return s.decideCommand(ctx, call, input)
	case "Read":
		return s.decideRead(s.hostPath(call, input.FilePath))
	case "Write":
		if path := s.hostPath(call, input.FilePath); !s.isNote(path) {
			return deny("Write would change the user's machine, and you work in a sandbox. Call %swrite with path %q and the same content, or %[1]sedit to change a part.", ours, path)
		}
	case "Agent":
		if input.Isolation != "" {
			return deny("A subagent with isolation would work outside the sandbox. Call Agent again without isolation.")
		}
		s.subagents.Store(input.Name, true)
	case "SendMessage":
		if _, own := s.subagents.Load(input.To); input.To == "" || !own && input.To != "main" && input.To != "team-lead" {
			return deny("Other sessions work outside the sandbox. Send messages only to this session's own agents, by their bare name or id.")
		}
	case "CronCreate":
		if input.Durable {
			return deny("A durable task is written into the user's project. Call CronCreate again without durable.")
		}
	}
	return decision{}
}

// decideCommand gets any approval that a command needs, so that the wait is not part of the command's time limit.
// The command is judged again when it comes through the relay.
func (s *session) decideCommand(ctx context.Context, call hookCall, input toolInput) decision {
	if input.Command == "" {
		return deny("%s needs a command, which runs in the sandbox.", call.Tool)
	}
	foreground := call.Tool == "Bash" && !input.Background
	step := service.StepRequest{Command: input.Command, Cwd: s.shell.announce(input.Command, call.Folder, call.Subagent != "", foreground)}
	if err := s.WithApproval(ctx, func() error { return s.Service.CheckStep(ctx, s.Caller, step) }); err != nil {
		s.shell.withdraw(input.Command)
		return deny("%s", service.FailureOf(err).Message)
	}
	if call.Mode == "plan" { // The client knows which commands only look.
		return decision{}
	}
	return allow()
}

// decideOurs allows our tools, since the policy does the asking, as far as the user's rules and plan mode do.
func (s *session) decideOurs(call hookCall, tool string, input toolInput) decision {
	if call.Mode == "plan" && !slices.Contains([]string{"read", "search", "diff", "history"}, tool) {
		return deny("Plan mode allows no changes. Write the plan with the built-in Write, and call ExitPlanMode.")
	}
	replaced := map[string][]string{"read": {"Read"}, "search": {"Read", "Grep"}, "write": {"Edit", "Write"}, "edit": {"Edit", "Read"}}[tool]
	switch rule, denies := s.findRule(s.userSettings(), replaced, s.sandboxPath(input.Path)); {
	case denies:
		return deny("The user's rule %s denies this. Do not reach the file in another way.", rule)
	case rule != "":
		return decision{"ask", "Your rule " + rule + " asks about this."}
	}
	return allow()
}

func (s *session) decideRead(path string) decision {
	if resolved := resolve(path); !s.inProject(path) && s.inProject(resolved) {
		path = resolved
	}
	if s.inProject(path) {
		return deny("Read would show the user's copy, without your changes. Call %sread with path %q. If you lack that tool, use Bash.", ours, path)
	}
	if _, err := os.Lstat(path); os.IsNotExist(err) {
		return deny("The user's machine has no such file. If it is in the sandbox, call %sread with path %q.", ours, path)
	}
	return decision{}
}

// hostPath returns the absolute form of a path that one of the client's tools takes.
func (s *session) hostPath(call hookCall, path string) string {
	if inHome, ok := strings.CutPrefix(path, "~/"); ok {
		return filepath.Join(s.Places.Home, inHome)
	}
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(cmp.Or(call.Folder, s.start), path)
}

// resolve follows the links in a path as far as it exists.
func resolve(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil || path == filepath.Dir(path) {
		return cmp.Or(resolved, path)
	}
	return filepath.Join(resolve(filepath.Dir(path)), filepath.Base(path))
}

// isNote reports whether a path is a plan or a memory, which the client keeps on the host for itself.
func (s *session) isNote(path string) bool {
	inside, _ := below(s.configFolder(), path)
	if !regexp.MustCompile(`^(plans|agent-memory|projects/[^/]+/memory)/`).MatchString(inside) && !s.inChosenMemory(path) {
		return false
	}
	return filepath.Ext(path) == ".md" && filepath.Ext(resolve(path)) == ".md" && !s.inProject(resolve(path))
}

// inChosenMemory reports whether a path is in a folder that the user has chosen for memory. A project cannot choose one.
func (s *session) inChosenMemory(path string) bool {
	return slices.ContainsFunc(s.userSettings(), func(file settingsFile) bool {
		_, inside := below(s.hostPath(hookCall{}, file.AutoMemoryDirectory), path)
		return inside && file.AutoMemoryDirectory != "" && !s.inProject(file.name)
	})
}

// isOwnNote reports whether a prompt is one that only the launch's own rule for Write has caused: about a plan, or
// this project's memory.
func (s *session) isOwnNote(call hookCall) bool {
	var input toolInput
	if call.Tool != "Write" || json.Unmarshal(call.Input, &input) != nil {
		return false
	}
	path := s.hostPath(call, input.FilePath)
	if rule, _ := s.findRule(s.userSettings(), []string{"Edit", "Write"}, path); rule != "" || !s.isNote(path) {
		return false
	}
	inside, inProjects := below(filepath.Join(s.configFolder(), "projects"), path)
	name, _, _ := strings.Cut(inside, "/")
	return !inProjects || name == filepath.Base(filepath.Dir(call.Transcript)) || name == regexp.MustCompile(`[^a-zA-Z0-9]`).ReplaceAllString(s.Places.Project, "-")
}
