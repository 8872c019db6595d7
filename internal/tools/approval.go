package tools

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
	approvalInput = "approval"
	approveField  = "approve"
)

// withApproval runs a call, and puts it to the user if the gate asks. The handler runs again with the
// reply, on every revision; the call is then judged afresh, so the reply meets what it now stands for.
func (s *Server) withApproval(ctx context.Context, request mcp.CallToolRequest, caller service.Caller, invoke invocation) (*mcp.CallToolResult, error) {
	result, refusal := invoke(ctx, s.service, caller)
	waiting, asks := errors.AsType[*gate.ApprovalError](refusal)
	if !asks || !clientOf(ctx).showsForms() {
		return result, refusal
	}
	if _, replied := server.InputResponse(request.Params.InputResponses, approvalInput); !replied {
		state, err := s.service.Offer(ctx, caller, waiting.Approval)
		if err != nil {
			return nil, err
		}
		return server.NewInputRequestBuilder(state).Elicit(approvalInput, question(waiting.Approval)).ToolResult(), nil
	}
	answer := replyOf(server.ElicitationResponse(request.Params.InputResponses, approvalInput))
	approved, err := s.service.Answer(ctx, caller, waiting.Approval, request.Params.RequestState, answer)
	switch {
	case err != nil:
		return nil, err
	case !approved:
		return nil, refusal
	}
	return invoke(ctx, s.service, caller)
}

// question has a required field with no default, since Codex accepts any other form unasked.
func question(approval gate.Approval) mcp.ElicitationParams {
	return mcp.ElicitationParams{
		Message: approval.Prompt(),
		RequestedSchema: schema{
			Type:       "object",
			Properties: map[string]schema{approveField: {Type: "boolean", Description: "Allow this once"}},
			Required:   []string{approveField},
		},
	}
}

func replyOf(result *mcp.ElicitationResult) gate.Reply {
	if result == nil || result.Action != mcp.ElicitationResponseActionAccept {
		return gate.Dismissed
	}
	var fields map[string]json.RawMessage
	if encoded, err := json.Marshal(result.Content); err != nil || json.Unmarshal(encoded, &fields) != nil {
		return gate.Dismissed
	}
	switch string(fields[approveField]) {
	case "true":
		return gate.Yes
	case "false":
		return gate.No
	}
	return gate.Dismissed
}
