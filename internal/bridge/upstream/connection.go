package upstream

import (
	"context"
	"os/exec"
	"sync/atomic"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/bridge/hosttool"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/mcpclient"
)

const maxStderr = 2000

// A connection is one life of a server, with what is known of it.
type connection struct {
	*mcpclient.Conn
	fingerprint string
	tools       atomic.Pointer[[]mcp.Tool]
}

func (s *Set) connect(ctx context.Context, loaded *config.Loaded, settings config.Server) (*mcpclient.Conn, error) {
	if settings.URL == "" {
		return mcpclient.Spawn(ctx, s.version, func(life context.Context) (*exec.Cmd, error) {
			cmd, err := hosttool.Prepare(life, loaded, settings.Command, settings.Command, settings.Env)
			if err == nil {
				cmd.Stderr = hosttool.NewExcerpt(maxStderr, s.secrets.ForHost(loaded))
			}
			return cmd, err
		})
	}
	headers, err := config.ResolveAll(settings.Headers)
	if err != nil {
		return nil, err
	}
	return mcpclient.Dial(ctx, s.version, settings.URL, headers, s.http)
}

func (c *connection) list(ctx context.Context) ([]mcp.Tool, error) {
	tools, err := c.List(ctx)
	if err == nil {
		c.tools.Store(&tools)
	}
	return tools, err
}
