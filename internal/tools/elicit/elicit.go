// Package elicit puts an approval to the person behind an MCP client, for every MCP door and on every
// revision of the protocol.
//
// Only a clear yes approves, and a reply counts only for the call that the person was asked about.
package elicit

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
)

const (
	inputName = "approval"
	// form has a required field with no default, since Codex accepts any other form without asking.
	form = `{"type":"object","properties":{"approve":{"type":"boolean","description":"Allow this once"}},"required":["approve"]}`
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
		question := mcp.ElicitationParams{Message: waiting.Prompt(), RequestedSchema: json.RawMessage(form)}
		return server.NewInputRequestBuilder(state).Elicit(inputName, question).ToolResult(), nil
	}
	reply := replyOf(server.ElicitationResponse(request.Params.InputResponses, inputName))
	approved, err := svc.Answer(ctx, caller, waiting.Approval, request.Params.RequestState, reply)
	switch {
	case err != nil:
		return nil, err
	case !approved:
		return nil, refusal
	}
	return call()
}

func replyOf(result *mcp.ElicitationResult) gate.Reply {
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
