package service

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/service/egress"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/text"
)

const proxyService = "proxy"

// A network is one connection's proxy and forwarded ports. They end with its session.
type network struct {
	link     *Link
	proxy    *egress.Proxy
	port     int
	life     context.Context
	ownPorts sync.Map // the ports of our listeners in the sandbox, by address

	mu        sync.Mutex
	following *config.Loaded
	env       []string
	forwards  map[uint16]forward
}

type forward struct {
	to   netip.AddrPort
	stop func()
}

func startNetwork(ctx context.Context, link *Link) (*network, error) {
	listener, err := wire.Listen(ctx, link.Conn.Session, proxyService, 0)
	if err != nil {
		return nil, fmt.Errorf("open the sandbox's proxy: %w", err)
	}
	life, stop := context.WithCancel(link.backend.life)
	n := &network{link: link, port: listener.Port(), life: life, forwards: map[uint16]forward{}}
	n.proxy = egress.New(egress.Options{StateDir: link.Conn.Config().Places.StateDir, Policy: link.Policy, Judge: n.judge, Inside: n.inside})
	link.backend.tasks.Go(func() {
		defer stop()
		_ = n.proxy.Serve(life, listener) // it fails only when the session ends, which each call reports
	})
	return n, nil
}

func (n *network) inside(address string) egress.Dial {
	port, own := n.ownPorts.Load(address)
	if !own {
		return nil
	}
	return func(ctx context.Context) (net.Conn, error) { return wire.Dial(ctx, n.link.Conn.Session, port.(int)) }
}

// judge takes a connection along the path, and the proxy then makes it. The guest is told of a refusal
// before the client is, so that the refusal is in the command's result.
func (n *network) judge(ctx context.Context, request egress.Request) error {
	loaded := n.link.Conn.Config()
	_, refusal := Perform(ctx, n.link, Step[struct{}]{
		Config: loaded, Client: proxyService,
		Judge: func() (gate.Action, error) {
			return gate.Action{Subject: request.Subject(), Verdict: request.Verdict, Connection: true}, nil
		},
	})
	if refusal == nil {
		return nil
	}
	masker := n.link.Secrets.ForRecords(loaded)
	notice := wire.Notice{Host: masker.Mask(request.Host), Port: request.Port}
	why := refusal.Error()
	if waiting, ok := errors.AsType[*gate.ApprovalError](refusal); ok {
		notice.Approval = waiting.ID
		why = fmt.Sprintf("it needs approval. %s, then try again.", waiting.Advice())
	} else if parts := request.Verdict.Deciding(); request.Verdict.Decision == policy.Deny && len(parts) > 0 {
		why = parts[0].Reason + ". Only the user can allow it, under policy.hosts in the configuration."
		if auth.IsLoopback(request.Host) {
			why += " That is the host's loopback; for the sandbox's own, bypass the proxy, as with `http_proxy= COMMAND`."
		}
	}
	notice.Text = masker.Mask(fmt.Sprintf("The connection to %s was refused: %s", text.Line(request.Subject()), why))
	_, _ = wire.PostNotice.Call(ctx, n.link.Conn.Session, notice) // the client is told either way
	return refusal
}

// variables leads a command to the proxy. It is asked before each command, which makes it the moment to
// follow an edited configuration.
func (n *network) variables(ctx context.Context) ([]string, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if loaded := n.link.Conn.Config(); loaded != n.following {
		if err := n.follow(ctx, loaded); err != nil {
			return nil, err
		}
		n.following = loaded
	}
	return n.env, nil
}

func (n *network) follow(ctx context.Context, loaded *config.Loaded) error {
	configured := &loaded.Config.Workspace
	mirrors, err := n.link.backend.service.registries.Env(ctx, loaded)
	if err != nil {
		return err
	}
	variables := egress.Env(n.port, configured.Env)
	for name, value := range mirrors {
		if _, set := configured.Env[name]; !set && configured.Secrets[name].IsZero() {
			variables[name] = value
		}
	}
	n.env = assignments(variables)
	if n.link.Conn.Unisolated {
		return nil // its loopback is the host's
	}
	current, err := n.link.backend.service.registries.Policy(ctx, loaded)
	if err == nil {
		n.forwardPorts(ctx, current.LoopbackPorts())
	}
	return err
}

func (n *network) forwardPorts(ctx context.Context, allowed []netip.AddrPort) {
	for port, open := range n.forwards {
		if !slices.Contains(allowed, open.to) {
			open.stop()
			delete(n.forwards, port)
		}
	}
	for _, to := range allowed {
		if _, taken := n.forwards[to.Port()]; taken {
			continue
		}
		listener, err := wire.Listen(ctx, n.link.Conn.Session, "forward-"+strconv.Itoa(int(to.Port())), int(to.Port()))
		if err != nil {
			n.link.backend.service.options.Log.Warn("a port of the host is reached only through the proxy", "sandbox", n.link.Conn.Name, "address", to, "error", err)
			continue
		}
		life, stop := context.WithCancel(n.life)
		n.forwards[to.Port()] = forward{to, func() {
			stop()
			_ = listener.Close() // now, so that the port is free for the next command
		}}
		n.link.backend.tasks.Go(func() { _ = n.proxy.Forward(life, listener, to) }) // it ends as the proxy does
	}
}
