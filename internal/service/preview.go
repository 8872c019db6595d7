package service

import (
	"context"
	"errors"
	"fmt"
	"net"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/preview"
	"sandbox-mcp/internal/support/errs"
)

// Preview makes a port of the sandbox reachable, until it is closed, the sandbox stops or the service is closed.
func (s *Service) Preview(ctx context.Context, caller Caller, request PreviewRequest) (PreviewResult, error) {
	return perform(ctx, s, caller, "preview", request.Target, func(c *call) (result PreviewResult, err error) {
		target := preview.Target{Port: request.Port, HostPort: request.HostPort, Protocol: preview.Protocol(request.Protocol)}
		switch err := target.Check(); {
		case err != nil:
			return result, err
		case caller.Remote && s.options.Publish == nil:
			return result, errs.Unavailable.Errorf("this server offers no previews; reach the port with a command in the sandbox")
		case request.Close:
			return result, c.closePreview(ctx, request.Port)
		case request.HostPort != 0 && s.options.Publish != nil:
			return result, errs.InvalidArgument.Errorf("this server chooses the address of a preview itself; leave out host_port")
		}
		subject := fmt.Sprintf("port %d (%s)", target.Port, target.Protocol)
		if target.HostPort != 0 {
			subject += fmt.Sprintf(" at the host's port %d", target.HostPort)
		}
		if err := c.enter(ctx, unjudged(subject)); err != nil {
			return result, err
		}
		if c.conn.Unisolated && target.HostPort == target.Port {
			return result, errs.InvalidArgument.Errorf("with the provider local, the server needs port %d of this machine itself; ask for another host port, or for none", target.Port)
		}
		c.noteSilentPort(ctx, target.Port)
		target.Sandbox, target.Dial = c.conn.Key, c.dialer()
		if s.options.Publish != nil {
			caller.Sandbox = c.name
			result.URL, err = s.options.Publish(ctx, caller, target)
			return result, err
		}
		hold, err := wire.HoldPreview(ctx, c.conn.Session, target.Port)
		if err != nil {
			return result, err
		}
		result.URL, result.ended, err = c.backend.previews.Open(target, hold)
		return result, err
	})
}

// closePreview ends the previews of a port, whichever process opened them. It starts no sandbox.
func (c *call) closePreview(ctx context.Context, port int) error {
	if err := c.pass(ctx, unjudged(fmt.Sprintf("close port %d", port))); err != nil {
		return err
	}
	if unpublish := c.service.options.Unpublish; unpublish != nil {
		caller := c.caller
		caller.Sandbox = c.name
		return unpublish(ctx, caller, port)
	}
	info, err := c.backend.manager.Inspect(ctx, c.loaded, c.ref())
	if err != nil && (!errors.Is(err, errs.NotFound) || !c.mayCreate()) {
		return err
	}
	found := false
	if info.Status == sandbox.Running {
		if err := c.open(ctx); err != nil {
			return err
		}
		if found, err = wire.PreviewClose.Call(ctx, c.conn.Session, port); err != nil {
			return err
		}
	}
	if !found {
		c.note(fmt.Sprintf("No preview of port %d was open.", port))
	}
	return nil
}

// noteSilentPort tells of a server that has no process. Dialling to find out would use up the one
// connection that some servers take.
func (c *call) noteSilentPort(ctx context.Context, port int) {
	if guest, err := wire.Info.Call(ctx, c.conn.Session, wire.None{}); err == nil && guest.Processes == 0 {
		c.note(fmt.Sprintf("Nothing runs in the sandbox yet; start a server on port %d with exec and background.", port))
	}
}

// dialer reaches the sandbox as it is at each connection, which counts as a use of it.
func (c *call) dialer() preview.Dial {
	b, ref := c.backend, c.ref()
	return func(ctx context.Context, port int) (net.Conn, error) {
		loaded, err := b.config.Current()
		if err != nil {
			return nil, err
		}
		conn, err := b.manager.Open(ctx, loaded, ref)
		if err != nil {
			return nil, err
		}
		return wire.Dial(ctx, conn.Session, port)
	}
}
