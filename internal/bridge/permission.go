package bridge

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/bridge/hosttool"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/tools/elicit"
	"sandbox-mcp/internal/tools/keepalive"
)

const (
	// PermissionTool judges a harness's own tool calls by the policy, in the form that Claude Code's
	// --permission-prompt-tool expects, or given a hook_event_name in that of a PreToolUse hook. It is
	// listed only for a URL with the query "permission". The query's "wait" is how long it waits for a
	// person, as in wait=30s. With "headless", a hook waits too, where it would leave the question to the
	// harness. With permission=codex, a hook is answered in the form that Codex expects.
	PermissionTool = "sandbox_permission"
	// HarnessClient stands for such a harness in approvals and the audit log.
	HarnessClient = "harness"

	permissionQuery = "permission"
	defaultWait     = 5 * time.Minute

	// searchHost is a host that no rule names, so that a search is judged as any other use of the network.
	searchHost = "web-search.invalid"
	httpPort   = 80
	httpsPort  = 443
)

func permissionDefinition() mcp.Tool {
	return mcp.Tool{
		Name: PermissionTool, Description: "Judges one of the harness's own tool calls by the user's policy. It is not meant for the model.",
		RawInputSchema: json.RawMessage(`{"type":"object","properties":{"tool_name":{"type":"string"},"input":{},` +
			`"hook_event_name":{"type":"string"},"permission_mode":{"type":"string"},"tool_use_id":{"type":"string"}},"required":["tool_name","input"]}`),
	}
}

// A toolUse is a call that a harness is about to make.
type toolUse struct {
	Tool     string
	Input    map[string]json.RawMessage // nil if it could not be read
	Hook     bool                       // a hook asks, and not a permission prompt
	Planning bool                       // the harness is in plan mode
}

func readToolUse(arguments []byte) toolUse {
	var request struct {
		Tool  string          `json:"tool_name"`
		Input json.RawMessage `json:"input"`
		Event string          `json:"hook_event_name"`
		Mode  string          `json:"permission_mode"`
	}
	_ = json.Unmarshal(arguments, &request) // What is mistyped counts as absent.
	var quoted string
	if json.Unmarshal(request.Input, &quoted) == nil { // a hook's template gives only text
		request.Input = json.RawMessage(quoted)
	}
	use := toolUse{Tool: request.Tool, Hook: request.Event != "", Planning: request.Mode == "plan"}
	_ = json.Unmarshal(request.Input, &use.Input)
	return use
}

// field is exact about letter case, as the harness is.
func (u toolUse) field(name string) (value string) {
	_ = json.Unmarshal(u.Input[name], &value) // Anything but a string counts as absent.
	return value
}

// permit answers a call of the permission tool.
func (e *endpoint) permit(ctx context.Context, request mcp.CallToolRequest) *mcp.CallToolResult {
	use, query := readToolUse(request.Params.RawArguments), queryOf(ctx)
	codex := query.Get(permissionQuery) == "codex"
	// Codex has no prompt that a hook can call for, but it shows a form.
	harnessAsks := use.Hook && !query.Has("headless") && (!codex || elicit.CanConfirm(ctx))
	said, subject, _ := e.decide(ctx, use, harnessAsks, query)
	if !use.Hook {
		return mcp.NewToolResultText(string(hosttool.Encode(said)))
	}
	if codex && said.Behavior == "ask" {
		// The gate's prompt warns of a subject that is too long for the screen, which Codex would cut with no mark.
		shown := gate.Approval{Question: "Allow this?", Subject: subject, Parts: []policy.Part{{Text: subject, Decision: policy.Ask, Reason: said.Message}}}
		question, yes := elicit.Confirm(ctx, request, shown.Prompt())
		if question != nil {
			return question
		}
		said.Behavior, said.Message = "allow", ""
		if !yes {
			said = decision{Behavior: "deny", Message: "the user did not allow this. Do not try it again; ask what they want instead"}
		}
	}
	// In plan mode, Claude Code must go on deciding what is harmless. Codex takes "allow" only with a new input.
	if said.Behavior == "allow" && (use.Planning && !strings.HasPrefix(use.Tool, "Web") || codex && said.Input == nil) {
		said.Behavior = ""
	}
	said.Event = "PreToolUse"
	return mcp.NewToolResultText(string(hosttool.Encode(struct {
		Output hookDecision `json:"hookSpecificOutput"`
	}{hookDecision(said)})))
}

// servePermission is the permission tool for a caller without MCP, which OpenCode's plugin is. If an approval
// still waits, the answer has the command that grants it.
func (e *endpoint) servePermission(w http.ResponseWriter, r *http.Request, body []byte) {
	w.Header().Set("Content-Type", "application/json")
	stop := keepalive.Every(e.keepAlive, func() {
		_, _ = io.WriteString(w, "\n") // A caller that has gone ends the request's context.
		flush(w)
	})
	said, _, err := e.decide(r.Context(), readToolUse(body), false, r.URL.Query())
	stop()
	var remedy string
	if waiting, ok := errors.AsType[*gate.ApprovalError](err); ok {
		remedy = waiting.Remedy()
	}
	_, _ = w.Write(hosttool.Encode(struct {
		decision
		Remedy string `json:"remedy,omitempty"`
	}{said, remedy}))
}

// A decision is the answer to a permission prompt, and a hookDecision the same for a hook.
type decision struct {
	Event    string          `json:"-"`
	Behavior string          `json:"behavior"`
	Input    json.RawMessage `json:"updatedInput,omitempty"`
	Message  string          `json:"message,omitempty"`
}

type hookDecision struct {
	Event    string          `json:"hookEventName"`
	Behavior string          `json:"permissionDecision,omitempty"`
	Input    json.RawMessage `json:"updatedInput,omitempty"`
	Message  string          `json:"permissionDecisionReason,omitempty"`
}

// decide judges a call, which the harness then makes itself, and denies whatever it cannot judge. It also
// returns what a person would need to see of the call, and the gate's refusal.
//
// The decision has an input only if a configured script was expanded in the command. Harnesses limit the size
// of an answer, so it cannot repeat the content of a write.
func (e *endpoint) decide(ctx context.Context, use toolUse, harnessAsks bool, query url.Values) (said decision, subject string, err error) {
	loaded, err := e.link.Config()
	if use.Tool == "" || use.Input == nil {
		err = errs.InvalidArgument.Errorf("the permission tool needs tool_name and input")
	}
	if err != nil {
		return decision{Behavior: "deny", Message: err.Error()}, "", err
	}
	wait, err := time.ParseDuration(query.Get("wait"))
	if err != nil {
		wait = defaultWait
	}
	said.Behavior = "allow"
	_, err = service.Perform(ctx, e.link, service.Step[struct{}]{
		Config: loaded, Client: HarnessClient, Tool: text.Shorten(use.Tool, maxQuoted), OnHost: true, ReadsProject: true,
		Judge: func() (gate.Action, error) {
			rules, err := e.link.Policy(ctx)
			if err != nil {
				return gate.Action{}, err
			}
			action, err := actionOf(rules, use)
			action.Digest, action.HarnessAsks = gate.Digest(string(hosttool.Encode(use.Input))), harnessAsks && !action.Connection
			subject = action.Subject
			if expanded := action.Verdict.Command; expanded != "" && expanded != use.field("command") {
				input := maps.Clone(use.Input)
				input["command"] = hosttool.Encode(expanded)
				said.Input = hosttool.Encode(input)
			}
			return action, err
		},
		Ask: func(approval gate.Approval) bool {
			ctx, cancel := context.WithTimeout(ctx, min(wait, gate.Lifetime))
			defer cancel()
			// On a terminal, OpenCode shows this itself, and a line of ours would garble its screen.
			if query.Get(permissionQuery) != "opencode" || query.Has("headless") && wait > 0 {
				e.log.Warn("a harness waits for approval", "tool", approval.Tool, "subject", text.Shorten(approval.Subject, maxQuoted), "run", approval.Remedy())
			}
			return e.link.AwaitAnswer(ctx, approval)
		},
	})
	if errors.Is(err, gate.ErrHarnessAsks) {
		said.Behavior, said.Message = "ask", err.Error()
	} else if err != nil {
		said = decision{Behavior: "deny", Message: err.Error()}
	}
	return said, subject, err
}

func actionOf(rules *policy.Policy, use toolUse) (gate.Action, error) {
	switch use.Tool {
	case "Bash", "PowerShell", "Monitor":
		if use.field("command") == "" {
			return gate.Action{}, errs.InvalidArgument.Errorf("the input of %s has no command", use.Tool)
		}
		verdict, err := rules.Command(use.field("command"), nil)
		return gate.Action{Subject: verdict.Command, Verdict: verdict}, err
	case "Write", "Edit", "MultiEdit", "NotebookEdit":
		path := cmp.Or(use.field("file_path"), use.field("notebook_path"))
		if path == "" {
			return gate.Action{}, errs.InvalidArgument.Errorf("the input of %s names no file", use.Tool)
		}
		return gate.Action{Subject: path, Verdict: rules.FileWrite(path), Detail: string(hosttool.Encode(use.Input))}, nil
	case "apply_patch":
		return patchAction(rules, use.field("command"))
	case "WebFetch":
		host, port, err := fetched(use.field("url"))
		// It is approved as a connection, so that the proxy then lets the fetch itself through.
		return gate.Action{Subject: policy.HostPort(host, port), Verdict: rules.Host(host, port), Detail: use.field("url"), Connection: true}, err
	case "WebSearch":
		verdict := rules.Host(searchHost, httpsPort)
		verdict.Always = policy.Grants{}
		return gate.Action{Subject: "search the web for: " + use.field("query"), Verdict: verdict}, nil
	}
	// What leaves the sandbox meets the gate on its way, at the proxy or the bridge.
	return gate.Action{Subject: use.Tool, Verdict: policy.Allowed(use.Tool, "no rule applies")}, nil
}

// patchAction judges each file that a patch of Codex or OpenCode names, and keeps the strictest verdict.
func patchAction(rules *policy.Policy, patch string) (gate.Action, error) {
	action := gate.Action{Detail: patch}
	var paths []string
	for line := range strings.Lines(patch) {
		header, path, _ := strings.Cut(strings.TrimSpace(line), ":")
		if !slices.Contains([]string{"*** Add File", "*** Update File", "*** Delete File", "*** Move to"}, header) {
			continue
		}
		path = strings.TrimSpace(path)
		verdict := rules.FileWrite(path)
		if paths == nil || policy.Stricter(action.Verdict.Decision, verdict.Decision) != action.Verdict.Decision {
			action.Verdict = verdict
		}
		paths = append(paths, path)
	}
	if paths == nil {
		return action, errs.InvalidArgument.Errorf("the patch names no file")
	}
	action.Subject = strings.Join(paths, ", ")
	return action, nil
}

func fetched(address string) (host string, port int, err error) {
	parsed, err := url.Parse(address)
	if err != nil || parsed.Hostname() == "" {
		return "", 0, errs.InvalidArgument.Errorf("the input of WebFetch has no URL with a host")
	}
	if port, err = strconv.Atoi(parsed.Port()); err != nil {
		port = httpsPort
		if strings.EqualFold(parsed.Scheme, "http") {
			port = httpPort
		}
	}
	return parsed.Hostname(), port, nil
}
