package elicit

import (
	"context"
	"encoding/json"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/gate"
)

// SessionOf returns the session of a message, if its client can show a form. Only the revisions before 2026-07-28
// have sessions.
func SessionOf(ctx context.Context) (server.SessionWithElicitation, bool) {
	session, ok := server.ClientSessionFromContext(ctx).(server.SessionWithElicitation)
	return session, ok && showsForms(ctx)
}

// Ask puts an approval to a session outside any call, and waits for the reply. Its results are those of
// [service.Service.Answer].
func Ask(ctx context.Context, svc *service.Service, caller service.Caller, session server.SessionWithElicitation, approval gate.Approval) (bool, error) {
	state, err := svc.Offer(ctx, caller, approval)
	if err != nil {
		return false, err
	}
	question := mcp.ElicitationParams{Message: approval.Prompt(), RequestedSchema: json.RawMessage(form)}
	result, err := session.RequestElicitation(ctx, mcp.ElicitationRequest{Params: question})
	if err != nil {
		return false, err
	}
	return svc.Answer(ctx, caller, approval, state, replyOf(result))
}
