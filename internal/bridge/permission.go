package bridge

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/url"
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
)

const (
	// PermissionTool judges a harness's own tool calls by the policy, in the form that Claude Code's
	// --permission-prompt-tool expects, or given a hook_event_name in that of a PreToolUse hook. It is
	// listed only for a URL with the query "permission". The query's "wait" is how long it waits for a
	// person, as in wait=30s.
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
			`"hook_event_name":{"type":"string"},"tool_use_id":{"type":"string"}},"required":["tool_name","input"]}`),
	}
}

// A toolUse is a call that a harness is about to make.
type toolUse struct {
	Tool  string
	Input map[string]json.RawMessage
}

// field is exact about letter case, as the harness is.
func (u toolUse) field(name string) (value string) {
	_ = json.Unmarshal(u.Input[name], &value) // Anything but a string counts as absent.
	return value
}

// permit denies whatever it cannot judge.
func (d *door) permit(ctx context.Context, arguments json.RawMessage) *mcp.CallToolResult {
	var request struct {
		Tool  string          `json:"tool_name"`
		Input json.RawMessage `json:"input"`
		Event string          `json:"hook_event_name"`
	}
	_ = json.Unmarshal(arguments, &request) // What is mistyped counts as absent.
	var quoted string
	if json.Unmarshal(request.Input, &quoted) == nil { // a hook's template gives only text
		request.Input = json.RawMessage(quoted)
	}
	use, err := toolUse{Tool: request.Tool}, errs.InvalidArgument.Errorf("the permission tool needs tool_name and input")
	if json.Unmarshal(request.Input, &use.Input) == nil && use.Tool != "" && use.Input != nil {
		err = d.judge(ctx, use, request.Event != "")
	}
	said := decision{Behavior: "allow", Input: hosttool.Encode(use.Input)}
	if errors.Is(err, gate.ErrHarnessAsks) {
		said.Behavior, said.Message = "ask", err.Error()
	} else if err != nil {
		said = decision{Behavior: "deny", Message: err.Error()}
	}
	if request.Event == "" {
		return mcp.NewToolResultText(string(hosttool.Encode(said)))
	}
	said.Event = "PreToolUse"
	return mcp.NewToolResultText(string(hosttool.Encode(struct {
		Output hookDecision `json:"hookSpecificOutput"`
	}{hookDecision(said)})))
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
	Behavior string          `json:"permissionDecision"`
	Input    json.RawMessage `json:"updatedInput,omitempty"`
	Message  string          `json:"permissionDecisionReason,omitempty"`
}

// judge returns nil if the harness may go ahead, which it then does itself. It expands a configured script
// in the input's command, since that is what was judged.
func (d *door) judge(ctx context.Context, use toolUse, harnessAsks bool) error {
	loaded, err := d.link.Config()
	if err != nil {
		return err
	}
	_, err = service.Perform(ctx, d.link, service.Step[struct{}]{
		Config: loaded, Client: HarnessClient, Tool: text.Shorten(use.Tool, maxQuoted), OnHost: true, ReadsProject: true,
		Judge: func() (gate.Action, error) {
			rules, err := d.link.Policy(ctx)
			if err != nil {
				return gate.Action{}, err
			}
			action, err := actionOf(rules, use)
			action.Digest, action.HarnessAsks = gate.Digest(string(hosttool.Encode(use.Input))), harnessAsks && !action.Connection
			if action.Verdict.Command != "" {
				use.Input["command"] = hosttool.Encode(action.Verdict.Command)
			}
			return action, err
		},
		Ask: func(approval gate.Approval) bool {
			wait, err := time.ParseDuration(queryOf(ctx).Get("wait"))
			if err != nil {
				wait = defaultWait
			}
			ctx, cancel := context.WithTimeout(ctx, min(wait, gate.Lifetime))
			defer cancel()
			d.log.Warn("a harness waits for approval", "tool", approval.Tool, "subject", text.Shorten(approval.Subject, maxQuoted), "run", approval.Remedy())
			return d.link.AwaitAnswer(ctx, approval)
		},
	})
	return err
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
