package elicit

import (
	"context"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/service/gate"
)

// SessionOf returns the session of a message, if its client can show a form. Only the revisions before 2026-07-28
// have sessions.
func SessionOf(ctx context.Context) (server.SessionWithElicitation, bool) {
	session, ok := server.ClientSessionFromContext(ctx).(server.SessionWithElicitation)
	return session, ok && showsForms(ctx)
}

// Put shows an approval in a session, and returns the reply. It stores nothing.
func Put(ctx context.Context, session server.SessionWithElicitation, approval gate.Approval) (gate.Reply, error) {
	var client string
	if described, ok := session.(server.SessionWithClientInfo); ok {
		client = described.GetClientInfo().Name
	}
	asked := time.Now()
	result, err := session.RequestElicitation(ctx, mcp.ElicitationRequest{Params: formFor(client, approval)})
	if err != nil {
		return gate.Dismissed, err
	}
	return replyOf(client, result, asked), nil
}
