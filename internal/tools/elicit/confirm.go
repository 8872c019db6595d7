package elicit

import (
	"context"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service/gate"
)

// CanConfirm reports whether the client can show the question of [Confirm].
func CanConfirm(ctx context.Context) bool { return showsForms(ctx) }

// Confirm returns the question for a request that has no reply yet, and otherwise whether the reply is yes.
// Any client can claim a yes, so this is only for what the client then does itself. It grants no approval.
func Confirm(ctx context.Context, request mcp.CallToolRequest, message string) (question *mcp.CallToolResult, yes bool) {
	if _, replied := server.InputResponse(request.Params.InputResponses, inputName); !replied {
		params := mcp.ElicitationParams{Message: message, RequestedSchema: onceForm(ClientOf(ctx).Name)}
		return server.NewInputRequestBuilder(inputName).Elicit(inputName, params).ToolResult(), false
	}
	return nil, replyOf("", server.ElicitationResponse(request.Params.InputResponses, inputName), time.Time{}) == gate.Yes
}
