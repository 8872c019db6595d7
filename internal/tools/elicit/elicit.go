// Package elicit puts an approval to the person behind an MCP client, for every MCP door and on every
// revision of the protocol.
//
// Only a clear yes approves, and a reply counts only for the call that the person was asked about.
package elicit

import (
	"context"
	"encoding/json"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
)

const (
	inputName = "approval"

	// readingTime is about what a person needs to read a question and decline it. It is ample for a busy machine.
	readingTime = 3 * time.Second
)

// Run runs a call. If the call needs approval and the client can show a form, the result is the question,
// and the client sends the request again with the reply. The call is then judged afresh, so the reply is
// held against what the call stands for now.
func Run(
	ctx context.Context, svc *service.Service, caller service.Caller, request mcp.CallToolRequest, call func() (*mcp.CallToolResult, error),
) (*mcp.CallToolResult, error) {
	result, refusal := call()
	waiting, asks := errors.AsType[*gate.ApprovalError](refusal)
	if !asks || !showsForms(ctx) {
		return result, refusal
	}
	if _, replied := server.InputResponse(request.Params.InputResponses, inputName); !replied {
		state, err := svc.Offer(ctx, caller, waiting.Approval)
		if err != nil {
			return nil, err
		}
		// The time only tells a no from a dismissal, so it needs no protection.
		state += "." + strconv.FormatInt(time.Now().UnixMilli(), 10)
		return server.NewInputRequestBuilder(state).Elicit(inputName, formFor(ClientOf(ctx).Name, waiting.Approval)).ToolResult(), nil
	}
	state, stamp, _ := strings.Cut(request.Params.RequestState, ".")
	asked, _ := strconv.ParseInt(stamp, 10, 64)
	reply := replyOf(ClientOf(ctx).Name, server.ElicitationResponse(request.Params.InputResponses, inputName), time.UnixMilli(asked))
	approved, err := svc.Answer(ctx, caller, waiting.Approval, state, reply)
	switch {
	case err != nil:
		return nil, err
	case !approved:
		return nil, refusal
	}
	return call()
}

// A form is the schema of what a person fills in.
type form struct {
	Type       string `json:"type"`
	Properties struct {
		Approve checkBox `json:"approve"`
		Project checkBox `json:"project,omitzero"`
	} `json:"properties"`
	Required []string `json:"required"`
}

type checkBox struct {
	Type        string `json:"type"`
	Default     *bool  `json:"default,omitempty"`
	Description string `json:"description"`
}

// onceForm asks for a yes to one call. Its field is required, since Codex accepts any other form without asking.
func onceForm(client string) form {
	f := form{Type: "object", Required: []string{"approve"}}
	f.Properties.Approve = checkBox{Type: "boolean", Description: "Allow this once"}
	// Without a default Codex selects True, so that a stray Enter would approve. Other clients get none, since
	// there a person who chose Accept and forgot the box would refuse.
	if isCodex(client) {
		f.Properties.Approve.Default = new(false)
	}
	return f
}

func formFor(client string, approval gate.Approval) mcp.ElicitationParams {
	f := onceForm(client)
	if approval.Tool == gate.ToolConnect {
		f.Properties.Approve.Description = "Allow it for this sandbox and its forks"
		if !approval.Always.IsZero() && approval.Tenant == "" {
			f.Properties.Project = checkBox{Type: "boolean", Default: new(false), Description: "And for every sandbox of this project, from now on"}
		}
	}
	return mcp.ElicitationParams{Message: approval.Prompt(), RequestedSchema: f}
}

func isCodex(client string) bool { return strings.HasPrefix(strings.ToLower(client), "codex") }

// replyOf reads a client's reply to a question that was put at the time asked.
//
// By the protocol a decline is a person's no, and a client with nobody to ask cancels. Codex also declines when it runs
// headless, and only its speed gives that away.
func replyOf(client string, result *mcp.ElicitationResult, asked time.Time) gate.Reply {
	if result != nil && result.Action == mcp.ElicitationResponseActionDecline {
		if isCodex(client) && time.Since(asked) < readingTime {
			return gate.Dismissed
		}
		return gate.No
	}
	if result == nil || result.Action != mcp.ElicitationResponseActionAccept {
		return gate.Dismissed
	}
	var fields map[string]json.RawMessage // A struct would take the field's name in any letter case.
	encoded, err := json.Marshal(result.Content)
	if err != nil || json.Unmarshal(encoded, &fields) != nil {
		return gate.Dismissed
	}
	switch string(fields["approve"]) {
	case "true":
		if string(fields["project"]) == "true" {
			return gate.Always
		}
		return gate.Yes
	case "false":
		return gate.No
	}
	return gate.Dismissed
}

// A Client is what the other end has said about itself.
type Client struct {
	Name         string
	Capabilities mcp.ClientCapabilities
}

// ClientOf returns the client of a request. The newest revision describes it in each request, and the
// older ones in the handshake.
func ClientOf(ctx context.Context) Client {
	if info := server.RequestProtocolInfoFromContext(ctx); info != nil && info.Modern {
		c := Client{Capabilities: *info.ClientCapabilities}
		if info.ClientInfo != nil {
			c.Name = info.ClientInfo.Name
		}
		return c
	}
	if session, ok := server.ClientSessionFromContext(ctx).(server.SessionWithClientInfo); ok {
		return Client{session.GetClientInfo().Name, session.GetClientCapabilities()}
	}
	return Client{}
}

// showsForms reports whether the client can elicit with a form. An empty capability means that it can.
func showsForms(ctx context.Context) bool {
	e := ClientOf(ctx).Capabilities.Elicitation
	return e != nil && (e.Form != nil || e.URL == nil)
}
