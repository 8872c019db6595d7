package tools

import (
	"context"
	"io"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/tools/stdio"
)

// ServeStdio serves one client until its input or ctx ends, neither of which is an error. Calls that
// are still at work are then cancelled and awaited. A Read of in that is blocked is left behind.
func ServeStdio(ctx context.Context, svc *service.Service, options Options, in io.Reader, out io.Writer) error {
	s := NewServer(svc, options)
	defer s.Close()
	return stdio.Serve(ctx, s.mcp, MaxRequest, in, out)
}
