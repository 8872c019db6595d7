package service

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/preview"
	"sandbox-mcp/internal/wire"
)

// Preview makes a port of the sandbox reachable until the service is closed or the sandbox removed.
func (s *Service) Preview(ctx context.Context, caller Caller, request PreviewRequest) (PreviewResult, error) {
	return perform(ctx, s, caller, "preview", request.Target, func(c *call) (result PreviewResult, err error) {
		protocol := cmp.Or(preview.Protocol(request.Protocol), preview.HTTP)
		switch {
		case request.Port < 1 || request.Port > math.MaxUint16:
			return result, errs.InvalidArgument.Errorf("port must be from 1 to %d, and is %d", math.MaxUint16, request.Port)
		case protocol != preview.HTTP && protocol != preview.TCP && protocol != preview.VNC:
			return result, errs.InvalidArgument.Errorf("protocol must be http, tcp or vnc")
		case caller.Remote && s.options.Publish == nil:
			return result, errs.Unavailable.Errorf("this server offers no previews; reach the port with a command in the sandbox")
		}
		if err := c.enter(ctx, unjudged(fmt.Sprintf("port %d (%s)", request.Port, protocol))); err != nil {
			return result, err
		}
		c.noteSilentPort(ctx, request.Port)
		target := preview.Target{Sandbox: c.box.Key, Port: request.Port, Protocol: protocol, Dial: c.dialer(), SharesNetwork: c.box.Unisolated}
		if s.options.Publish != nil {
			caller.Sandbox = c.name
			result.URL, err = s.options.Publish(ctx, caller, target)
		} else {
			result.URL, err = c.backend.previews.Open(target)
		}
		return result, err
	})
}

// noteSilentPort tells of a server that has no process. Dialling to find out would use up the one
// connection that some servers take.
func (c *call) noteSilentPort(ctx context.Context, port int) {
	if guest, err := wire.Info.Call(ctx, c.box.Session, wire.None{}); err == nil && guest.Processes == 0 {
		c.note(fmt.Sprintf("Nothing runs in the sandbox yet; start a server on port %d with exec and background.", port))
	}
}

// dialer reaches the sandbox as it is at each connection, so that a preview outlives a restart.
func (c *call) dialer() preview.Dial {
	b, ref := c.backend, c.ref()
	return func(ctx context.Context, port int) (net.Conn, error) {
		loaded, err := b.config.Current()
		if err != nil {
			return nil, err
		}
		box, err := b.manager.Open(ctx, loaded, ref)
		if err != nil {
			return nil, err
		}
		return wire.Dial(ctx, box.Session, port)
	}
}
