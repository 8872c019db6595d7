package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/service/preview"
	"sandbox-mcp/internal/support/errs"
)

// Preview makes a port of the sandbox reachable, until it is closed, the sandbox stops or the service is closed.
func (s *Service) Preview(ctx context.Context, caller Caller, request PreviewRequest) (PreviewResult, error) {
	target := preview.Target{Port: request.Port, HostPort: request.HostPort, Protocol: preview.Protocol(request.Protocol)}
	return perform(ctx, s, caller, operation[PreviewResult]{
		tool: "preview", target: request.Target, needs: needs{sandbox: !request.Close},
		judge: func(*call) (gate.Action, error) {
			switch err := target.Check(); {
			case err != nil:
				return gate.Action{}, err
			case caller.Remote && s.options.Publish == nil:
				return gate.Action{}, errs.Unavailable.Errorf("this server offers no previews; reach the port with a command in the sandbox")
			case request.Close:
				return unjudged(fmt.Sprintf("close port %d", target.Port)), nil
			case request.HostPort != 0 && s.options.Publish != nil:
				return gate.Action{}, errs.InvalidArgument.Errorf("this server chooses the address of a preview itself; leave out host_port")
			}
			subject := fmt.Sprintf("port %d (%s)", target.Port, target.Protocol)
			if target.HostPort != 0 {
				subject += fmt.Sprintf(" at the host's port %d", target.HostPort)
			}
			return unjudged(subject), nil
		},
		run: func(c *allowedCall) (result PreviewResult, err error) {
			if request.Close {
				return result, c.closePreview(ctx, target.Port)
			}
			if c.conn.Unisolated && target.HostPort == target.Port {
				return result, errs.InvalidArgument.Errorf("without isolation, the server needs port %d of this machine itself; ask for another host port, or for none", target.Port)
			}
			c.noteSilentPort(ctx, target.Port)
			target.Sandbox, target.Dial = c.conn.Key, c.backend.dialer(c.ref())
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
		},
	})
}

// closePreview ends the previews of a port, whichever process opened them. It starts no sandbox.
func (c *allowedCall) closePreview(ctx context.Context, port int) error {
	if unpublish := c.backend.service.options.Unpublish; unpublish != nil {
		caller := c.caller
		caller.Sandbox = c.name
		return unpublish(ctx, caller, port)
	}
	info, err := c.backend.manager.Reader.Inspect(ctx, c.loaded, c.ref())
	if err != nil && (!errors.Is(err, errs.NotFound) || !c.mayCreate()) {
		return err
	}
	found := false
	if info.Status == sandbox.Running {
		if err := c.connect(ctx); err != nil {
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

// noteSilentPort tells the caller if nothing runs that could serve the port. Dialling to find out would use up the one
// connection that some servers take.
func (c *allowedCall) noteSilentPort(ctx context.Context, port int) {
	if guest, err := wire.Info.Call(ctx, c.conn.Session, wire.None{}); err == nil && guest.Processes == 0 {
		c.note(fmt.Sprintf("Nothing runs in the sandbox yet; start a server on port %d with exec and background.", port))
	}
}

// Dialer returns the way to the ports of the caller's sandbox, for a preview that [Service.Preview] has
// let through the gate, perhaps in another process. It creates no sandbox.
func (s *Service) Dialer(ctx context.Context, caller Caller) (preview.Dial, error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return nil, err
	}
	return c.backend.dialer(sandbox.Ref{Tenant: caller.Tenant, Name: cmp.Or(caller.Sandbox, DefaultSandbox)}), nil
}

// dialer reaches the sandbox as it is at each connection, which counts as a use of it.
func (b *backend) dialer(ref sandbox.Ref) preview.Dial {
	return func(ctx context.Context, port int) (net.Conn, error) {
		loaded, err := b.config.Current()
		if err != nil {
			return nil, err
		}
		conn, err := b.manager.Open(ctx, loaded, ref)
		if err != nil {
			return nil, err
		}
		// The server behind the port may need the proxy, and no other call may have connected yet.
		if _, err := b.linkTo(ctx, conn); err != nil {
			return nil, err
		}
		return wire.Dial(ctx, conn.Session, port)
	}
}
