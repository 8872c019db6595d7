package bridge

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net"
	"strings"
	"time"

	"sandbox-mcp/internal/bridge/ngrok"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/service/egress"
	"sandbox-mcp/internal/support/errs"
)

// revokeTimeout bounds the revocation of the tokens when a bridge closes.
const revokeTimeout = 10 * time.Second

// RemoteOptions set up a [Remote].
type RemoteOptions struct {
	Version string
	Log     *slog.Logger // nil discards

	// Listen is the address on this machine. Empty is a free port on loopback.
	Listen string
	// Tunnel asks for ngrok, whatever the configuration says. Nothing then listens on this machine.
	Tunnel bool
	// NgrokToken is the user's authtoken.
	NgrokToken string
	// Elicit lets the caller answer approvals. Set it only if the tokens go to a client that asks a
	// person, and that no agent's commands can read them from.
	Elicit bool
	// KeepAlive is how often a call that is not done says so. Zero is 20 s.
	KeepAlive time.Duration
}

// Access is all that a sandbox which runs elsewhere needs.
type Access struct {
	URL          string            `json:"url"`
	Token        string            `json:"token"`
	RefreshToken string            `json:"refresh_token"`
	RefreshURL   string            `json:"refresh_url"`
	Headers      map[string]string `json:"headers,omitempty"` // to send besides the token
	Routes       map[string]string `json:"routes,omitempty"`  // base URLs by name
	Listen       string            `json:"listen,omitempty"`  // where a public URL must lead
}

// A Remote is the bridge for a sandbox that runs elsewhere. Close it before its service.
type Remote struct {
	Access Access

	endpoint *endpoint
	listener net.Listener
	done     chan struct{}
	err      error
}

// Open starts serving the caller's sandbox, which need not exist here. If it fails, nothing is left open.
func Open(ctx context.Context, svc *service.Service, caller service.Caller, options RemoteOptions) (*Remote, error) {
	loaded, err := svc.Config(caller)
	if err != nil {
		return nil, err
	}
	link, historyID, err := svc.Outside(ctx, caller)
	if err != nil {
		return nil, err
	}
	r := &Remote{done: make(chan struct{}), endpoint: &endpoint{
		link: link, version: options.Version, log: cmp.Or(options.Log, slog.New(slog.DiscardHandler)), keepAlive: options.KeepAlive,
		tokens: auth.NewBridgeTokens(link.Store.Records(), auth.Scope{Tenant: caller.Tenant, Sandbox: historyID, Endpoint: rand.Text()}),
	}}
	if options.Elicit {
		r.endpoint.approver = &approver{svc, caller}
	}
	if err := r.listen(ctx, loaded, options); err != nil {
		return nil, err
	}
	if b := &loaded.Config.Bridge; len(b.Tools)+len(b.Servers)+len(b.Routes) == 0 {
		r.endpoint.log.Warn("the bridge has nothing to offer yet; add tools, servers or routes under bridge in the configuration")
	}
	grant, err := r.endpoint.issue(ctx)
	if err != nil {
		return nil, errors.Join(err, r.listener.Close())
	}
	r.Access.URL, r.Access.RefreshURL = r.endpoint.base+mcpPath, r.endpoint.base+tokenPath
	r.Access.Token, r.Access.RefreshToken, r.Access.Routes = grant.Access, grant.Refresh, map[string]string{}
	for name := range loaded.Config.Bridge.Routes {
		r.Access.Routes[name] = r.endpoint.routeURL(grant, name)
	}
	go func() {
		defer close(r.done)
		r.err = r.endpoint.serve(r.listener)
	}()
	return r, nil
}

func (r *Remote) listen(ctx context.Context, loaded *config.Loaded, options RemoteOptions) (err error) {
	settings := &loaded.Config.Bridge
	if options.Tunnel || settings.Tunnel == config.TunnelNgrok {
		if options.Listen != "" {
			return errs.InvalidArgument.Errorf("a bridge behind ngrok opens no port on this machine; leave out --listen")
		}
		tunnel, err := ngrok.Open(ctx, ngrok.Options{
			Token: options.NgrokToken, Log: r.endpoint.log, Address: settings.Ngrok.ConnectURL, CAFile: settings.Ngrok.ConnectCAs,
		})
		if err != nil {
			return err
		}
		r.listener, r.endpoint.base, r.Access.Headers = tunnel, tunnel.URL(), map[string]string{ngrok.SkipWarningHeader: "1"}
		return nil
	}
	if _, _, err := net.SplitHostPort(options.Listen); err != nil && options.Listen != "" {
		return errs.InvalidArgument.Errorf("--listen %q is not an address; write HOST:PORT, such as 127.0.0.1:8700", options.Listen)
	}
	if r.listener, err = egress.Listen(loaded.Places.StateDir, cmp.Or(options.Listen, "127.0.0.1:0")); err != nil {
		return errs.Unavailable.Errorf("open the bridge: %w; choose another address with --listen", err)
	}
	r.endpoint.base = "http://" + r.listener.Addr().String()
	if settings.PublicURL != "" {
		r.endpoint.base, r.Access.Listen = strings.TrimSuffix(strings.TrimRight(settings.PublicURL, "/"), mcpPath), r.listener.Addr().String()
	} else if !auth.IsLoopback(auth.HostName(r.listener.Addr().String())) {
		r.endpoint.log.Warn("the bridge's tokens will cross the network in clear; put a proxy with TLS in front, and set bridge.public_url", "address", r.listener.Addr())
	}
	return nil
}

// Done is closed when the bridge has stopped, which it does by itself if its tunnel ends for good.
func (r *Remote) Done() <-chan struct{} { return r.done }

// Close ends the calls in progress, closes the port or tunnel, and revokes the tokens. It returns what
// stopped the bridge, if that came first. It can be repeated.
func (r *Remote) Close(ctx context.Context) error {
	_ = r.listener.Close() // Serving reports how it ended.
	<-r.done
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), revokeTimeout)
	defer cancel()
	err := r.endpoint.tokens.Revoke(ctx)
	if errors.Is(r.err, net.ErrClosed) {
		return err
	}
	return errors.Join(r.err, err)
}
