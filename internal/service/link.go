package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/config/secrets"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/service/egress"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/internal/support/text"
)

// A Link is the way by which what runs in a sandbox reaches the host: through the proxy, or through a
// [Endpoint]. Each thing that it asks for is a [Step].
type Link struct {
	Conn    *sandbox.Conn // nil for a sandbox that runs elsewhere
	Store   *store.Store
	Secrets *secrets.List

	backend *backend
	scope   gate.Scope
	given   secrets.History // the values of workspace.secrets that this connection's commands have had

	questions    *questions
	outsidePaths outsidePaths
	ownPorts     sync.Map // the ports of our listeners in the sandbox, by address

	starting sync.Mutex
	watching bool // for the guest's questions
	network  *network
	endpoint Endpoint
	remotes  remotes
}

// An Endpoint is a server inside a sandbox that leads to the host, as the bridge does.
type Endpoint interface {
	// Variables returns, as NAME=value, what leads a command to the endpoint. It is asked for each command, so
	// it must be quick.
	Variables(ctx context.Context) ([]string, error)
	// OpenRoute serves a route that is not in the configuration until ctx ends, and returns its URL. This
	// process serves it, whichever serves the endpoint, so it may use this process's variables.
	OpenRoute(ctx context.Context, name string, route config.Route) (string, error)
}

// A Step is one thing that a sandbox asks of the host.
type Step[R any] struct {
	Config       *config.Loaded // what it is judged by
	Client, Tool string         // their names in approvals and the audit log
	// OnHost also masks the secrets that never enter a sandbox. ReadsProject looks for the project's .env
	// files first, since a program on the host can read them.
	OnHost, ReadsProject bool

	// Judge checks the request, and returns what is about to be done with the policy's verdict on it.
	Judge func() (gate.Action, error)
	// From is the remote address of the connection that it came by. It lets a question name the very command.
	From string
	// Ask, if set, replaces the usual way of asking a person, and reports whether they have answered.
	Ask func(gate.Approval) bool
	// Run does the step, once the gate has allowed it. It needs the masker only for text that it cuts. If it
	// returns an entry, that goes in the audit log as the step's end. It is nil for a step that only asks.
	Run func(*mask.Masker) (R, *audit.Entry, error)
}

// Perform takes a step along the same path as every operation. Its result and its error are masked.
//
// A step that needs approval is held while a person is asked. With nobody to ask, it fails at once.
func Perform[R any](ctx context.Context, link *Link, step Step[R]) (R, error) {
	if step.Ask == nil && link.Conn != nil {
		step.Ask = func(approval gate.Approval) bool { return link.hold(ctx, approval, step.From) }
	}
	c := &call{
		backend: link.backend, loaded: step.Config, caller: Caller{Tenant: link.scope.Tenant, Client: step.Client},
		scope: link.scope, name: link.scope.Sandbox, linked: true, onHost: step.OnHost,
	}
	if step.ReadsProject {
		c.masker = link.HostMasker(ctx, step.Config)
	} else {
		c.masker = c.recordMasker()
	}
	result, err := take(ctx, c, operation[R]{
		tool:  step.Tool,
		judge: func(*call) (gate.Action, error) { return step.Judge() },
		ask:   step.Ask,
		run: func(c *allowedCall) (result R, _ error) {
			if step.Run == nil {
				return result, nil
			}
			result, end, err := step.Run(c.masker)
			if end != nil {
				c.auditEnd(ctx, *end)
			}
			return result, err
		},
	})
	// Notices are about the host, and none of the sandbox's business.
	for _, notice := range c.notices {
		c.backend.service.options.Log.Warn(c.masker.Mask(notice), "tool", step.Tool)
	}
	c.notices = nil
	return masked(c, result, err)
}

// Config returns the configuration as it stands now.
func (l *Link) Config() (*config.Loaded, error) { return l.backend.config.Current() }

// Policy returns the policy that connections are judged by now, with its presets.
func (l *Link) Policy(ctx context.Context) (*policy.Policy, error) {
	loaded, err := l.Config()
	if err != nil {
		return nil, err
	}
	return l.backend.service.registries.Policy(ctx, loaded)
}

// HostMasker returns what to hide now in the answer of a program on the host.
func (l *Link) HostMasker(ctx context.Context, loaded *config.Loaded) *mask.Masker {
	l.backend.readProjectEnv(ctx, loaded, true)
	return l.Secrets.ForHost(loaded).With(l.Secrets.ProjectEnv(loaded)...)
}

// AwaitAnswer is [gate.Gate.Await], for a [Step.Ask].
func (l *Link) AwaitAnswer(ctx context.Context, approval gate.Approval) bool {
	return l.backend.gate.Await(ctx, approval)
}

// Listen opens a port for an endpoint in the sandbox. The listener fails when the connection's session ends.
// The proxy leads to it as well, for clients that ignore NO_PROXY.
func (l *Link) Listen(ctx context.Context, name string) (net.Listener, error) {
	listener, err := wire.Listen(ctx, l.Conn.Session, name, 0)
	if err != nil {
		return nil, fmt.Errorf("open the sandbox's %s: %w", name, err)
	}
	l.ownPorts.Store(listener.Addr().String(), listener.Port())
	return listener, nil
}

// Go starts a task, which must end with the connection's session. The store stays open until it has.
func (l *Link) Go(task func()) { l.backend.tasks.Go(task) }

// Outside returns the link of a sandbox that runs elsewhere, and the id of the history that a sandbox of
// the same name has here. Nothing is created. Its steps must have ended before [Service.Close].
func (s *Service) Outside(ctx context.Context, caller Caller) (_ *Link, historyID string, _ error) {
	c, err := s.newCall(ctx, caller)
	if err != nil {
		return nil, "", err
	}
	c.name = cmp.Or(caller.Sandbox, DefaultSandbox)
	if err := sandbox.CheckName(c.name); err != nil {
		return nil, "", err
	}
	history, err := c.history(ctx)
	if err != nil && !errors.Is(err, errs.NotFound) {
		return nil, "", err
	}
	return c.backend.newLink(nil, scopeOf(c.loaded, c.ref())), history.ID(), nil
}

func (b *backend) newLink(conn *sandbox.Conn, scope gate.Scope) *Link {
	return &Link{Conn: conn, Store: b.store, Secrets: &b.secrets, backend: b, scope: scope, questions: newQuestions()}
}

// linkTo returns the link of a connection. The first call for a connection starts its proxy and its endpoint,
// and the next finishes what a failed one began.
func (b *backend) linkTo(ctx context.Context, conn *sandbox.Conn) (*Link, error) {
	b.mu.Lock()
	l := b.links[conn]
	if l == nil {
		maps.DeleteFunc(b.links, func(old *sandbox.Conn, _ *Link) bool { return poll.Closed(old.Session.Done()) })
		l = b.newLink(conn, scopeOf(conn.Config(), conn.Ref))
		b.links[conn] = l
	}
	b.mu.Unlock()

	l.starting.Lock()
	defer l.starting.Unlock()
	// Each takes a round trip, so they start together.
	var starts errgroup.Group
	if !l.watching {
		starts.Go(func() error {
			err := l.watchQuestions(ctx)
			l.watching = err == nil
			return err
		})
	}
	if l.network == nil {
		starts.Go(func() (err error) {
			l.network, err = startNetwork(ctx, l)
			return err
		})
	}
	if openEndpoint := b.service.options.OpenEndpoint; l.endpoint == nil && openEndpoint != nil {
		starts.Go(func() error {
			endpoint, err := openEndpoint(ctx, l)
			if err == nil {
				l.endpoint = endpoint
			}
			return err
		})
	}
	return l, starts.Wait()
}

// env returns what a command needs besides the configured variables: the way to the proxy and to the endpoint.
func (l *Link) env(ctx context.Context) (sandbox.Env, error) {
	loaded := l.Conn.Config()
	l.Secrets.ForRecords(loaded) // A secret's file may have changed since the call began, and the list must keep this value too.
	// The guest masks output before it cuts it, so it goes on hiding the values that it was given earlier. It
	// learns no other: not the token of the source, nor what only other sandboxes had.
	env := sandbox.Env{Secrets: l.given.Add(config.ValuesOf(slices.Collect(maps.Values(loaded.Config.Workspace.Secrets))))}
	proxy, err := l.network.variables(ctx)
	if err == nil {
		proxy, err = l.withCredentials(ctx, loaded, proxy)
	}
	if err != nil {
		return env, err
	}
	git, err := l.remotes.variables(ctx, l)
	if err != nil {
		return env, err
	}
	var endpoint []string
	if l.endpoint != nil {
		endpoint, err = l.endpoint.Variables(ctx)
	}
	env.Vars = slices.Concat(proxy, git, endpoint)
	return env, err
}

const proxyService = "proxy"

// A network is one connection's proxy and forwarded ports. They end with its session.
type network struct {
	link      *Link
	proxy     *egress.Proxy
	port      int
	life      context.Context
	hostPorts hostPorts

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
	n.proxy = egress.New(egress.Options{
		StateDir: link.Conn.Config().Places.StateDir, Policy: n.policy, Judge: n.judge, Inside: n.inside,
		Intercept:  link.credentials().Intercept,
		IsRegistry: func(ctx context.Context, host string, port int) bool { return n.registries(ctx, host, port) != nil },
	})
	link.backend.tasks.Go(func() {
		defer stop()
		_ = n.proxy.Serve(life, listener) // it fails only when the session ends, which each call reports
	})
	return n, nil
}

func (n *network) inside(address string) egress.Dial {
	port, own := n.link.ownPorts.Load(address)
	if !own {
		return nil
	}
	return func(ctx context.Context) (net.Conn, error) { return wire.Dial(ctx, n.link.Conn.Session, port.(int)) }
}

// registries returns the user's package registries, if a host is one of them. Those of a team server are its operator's,
// which a tenant's approval must not open.
func (n *network) registries(ctx context.Context, host string, port int) []string {
	if n.link.scope.Tenant != "" {
		return nil
	}
	return n.link.backend.service.registries.Group(ctx, n.link.Conn.Config(), host, port)
}

// judge takes a connection along the path, and the proxy then makes it. The guest is told of a refusal
// before the client is, so that the refusal is in the command's result.
func (n *network) judge(ctx context.Context, request egress.Request) error {
	loaded := n.link.Conn.Config()
	_, refusal := Perform(ctx, n.link, Step[struct{}]{
		Config: loaded, Client: proxyService, From: request.From,
		Judge: func() (gate.Action, error) {
			action := gate.Action{Subject: request.Subject(), Verdict: request.Verdict, Connection: true}
			if request.Verdict.Decision == policy.Ask {
				action.Group = n.registries(ctx, request.Host, request.Port)
			}
			if action.Group != nil {
				action.Question = fmt.Sprintf("Let sandbox %q and its forks use your package registries from now on?", n.link.scope.Sandbox)
			}
			return action, nil
		},
	})
	if refusal == nil {
		return nil
	}
	reported := refusal
	if parts := request.Verdict.Deciding(); request.Verdict.Decision == policy.Deny && len(parts) > 0 {
		why := parts[0].Reason + ". Only the user can allow it, under policy.hosts in the configuration."
		if auth.IsLoopback(request.Host) {
			why += " That is the host's loopback; for the sandbox's own, bypass the proxy, as with `http_proxy= COMMAND`."
		}
		reported = errors.New(why)
	}
	n.link.report(ctx, wire.Notice{Host: request.Host, Port: request.Port}, "The connection to "+text.Line(request.Subject()), reported)
	if errors.Is(refusal, gate.ErrRefused) { // The proxy has already said what it refused.
		return errs.Denied.Errorf("the user said no. %s", gate.AfterRefusal)
	}
	return refusal
}

// variables leads a command to the proxy. It is asked before each command, which makes it the moment to
// follow an edited configuration.
func (n *network) variables(ctx context.Context) ([]string, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	newPorts, err := n.hostPorts.refresh(ctx, n.link)
	if err != nil {
		return nil, err
	}
	if loaded := n.link.Conn.Config(); loaded != n.following || newPorts {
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
	egress.AddToolchainVariables(variables, configured.Env, n.link.Conn.Guest.Home)
	for name, value := range mirrors {
		if _, set := configured.Env[name]; !set && configured.Secrets[name].IsZero() {
			variables[name] = value
		}
	}
	n.env = assignments(variables)
	if n.link.Conn.Unisolated {
		return nil // its loopback is the host's
	}
	current, err := n.policy(ctx)
	if err != nil {
		return err
	}
	ports := current.LoopbackPorts()
	if n.link.scope.Tenant == "" {
		ports = append(ports, egress.LoopbackRegistries(loaded)...)
	}
	n.forwardPorts(ctx, ports)
	return nil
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
