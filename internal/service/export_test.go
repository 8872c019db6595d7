package service

import (
	"context"

	"sandbox-mcp/internal/sandbox"
)

// ConnOf gives a test the connection to the caller's sandbox, which no method of a Service hands out.
func ConnOf(ctx context.Context, s *Service, caller Caller) (conn *sandbox.Conn, _ error) {
	_, err := perform(ctx, s, caller, operation[Notes]{
		tool: "test", needs: needs{sandbox: true}, judge: always(""),
		run: func(c *allowedCall) (Notes, error) {
			conn = c.conn
			return Notes{}, nil
		},
	})
	return conn, err
}
