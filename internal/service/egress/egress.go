// Package egress is a sandbox's only way to the network: an HTTP proxy, and forwarded ports of the
// host's loopback, served on listeners that the caller supplies.
//
// Every connection and every plain request is judged. A name is not resolved until the policy lets
// it pass, because a DNS query can carry data out. What is dialled is an address that was judged,
// unless the host's own upstream proxy does the dialling. No policy opens a listener of sandbox-mcp
// itself. The client is untrusted: its connections and headers are bounded.
package egress

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/net/http/httpproxy"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

const (
	resolveTimeout = 15 * time.Second
	// Behind an upstream proxy the host often has no DNS at all, and every connection would wait for it.
	resolveTimeoutWithUpstream = 2 * time.Second
)

// recheckInterval is how often an open connection is held against the policy.
const recheckInterval = time.Second

// A Request is a connection that a sandbox wants, with the policy's verdict on it.
type Request struct {
	Host      string // a name in lower case, or an address in its one standard spelling
	Port      int
	Addresses []netip.Addr // those that the verdict is about; none if the name was not resolved
	Verdict   policy.Verdict
	From      string // the client's address in the sandbox
}

// fromKey carries [Request.From] in a context.
type fromKey struct{}

// Subject returns host:port, as approvals and grants spell it.
func (r Request) Subject() string { return policy.HostPort(r.Host, r.Port) }

// A Resolver looks up names. [net.Resolver] is one.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// A Dial opens a connection.
type Dial func(context.Context) (net.Conn, error)

// Options configure a [Proxy]. Policy, Judge and StateDir are required.
type Options struct {
	// Policy returns the policy in force. It is called for each request: see [Registries.Policy].
	Policy func(ctx context.Context) (*policy.Policy, error)

	// Judge acts on a verdict, allowed or not: it looks for an approval, audits, and tells the sandbox
	// of a refusal. It returns nil to let the connection go on, and otherwise an error whose text the
	// client is shown. It may wait for a person. It is called once for a request, and a second
	// time if an approved name then resolves to an address that is denied. It cannot lift a denial.
	Judge func(ctx context.Context, r Request) error

	// IsRegistry reports whether a host is one of the user's package registries: see [policy.Policy.Registry]. It may be nil.
	IsRegistry func(ctx context.Context, host string, port int) bool

	// StateDir is where our own listeners are registered.
	StateDir string

	// Inside returns the way to an address that is the sandbox's own, such as its bridge's, or nil. Clients
	// that ignore NO_PROXY ask the proxy for it. That leaves no sandbox, so it is not judged. It may be nil.
	Inside func(address string) Dial

	// Intercept returns what answers the HTTPS requests for a host and port that were admitted, or nil to leave
	// their TLS closed. dial is the admitted way there. It may be nil.
	Intercept func(ctx context.Context, host string, port int, dial Dial) (Interception, error)

	Resolver Resolver          // the default is the system's
	Upstream *httpproxy.Config // the default is what this process's environment says
}

// A Proxy judges and carries the connections of one sandbox. It holds nothing between calls of its methods.
type Proxy struct {
	options  Options
	upstream upstream
}

// New returns a proxy.
func New(options Options) *Proxy {
	options.Resolver = cmp.Or[Resolver](options.Resolver, net.DefaultResolver)
	return &Proxy{options: options, upstream: newUpstream(options.Upstream)}
}

// admit judges a connection, and returns the way to make it.
func (p *Proxy) admit(ctx context.Context, scheme string, to target) (route, error) {
	if p.options.Inside != nil {
		if dial := p.options.Inside(to.String()); dial != nil {
			return route{target: to, inside: dial}, nil
		}
	}
	rules, err := p.options.Policy(ctx)
	if err != nil {
		return route{}, err
	}
	request := Request{Host: to.host, Port: to.port, Addresses: to.fixedAddresses(), Verdict: rules.Host(to.host, to.port)}
	request.From, _ = ctx.Value(fromKey{}).(string)
	via, err := p.upstream.proxyFor(scheme, to)
	if err != nil {
		return route{}, err
	}
	judged := false
	if request.Addresses == nil {
		// A name that the policy does not allow outright is resolved only once the gate has let it pass.
		judged = request.Verdict.Decision != policy.Allow
		if judged {
			if err := p.judge(ctx, request); err != nil {
				return route{}, err
			}
		}
		request.Addresses, err = p.resolve(ctx, to.host, via != nil)
	}
	if len(request.Addresses) > 0 {
		request.Addresses, request.Verdict = p.choose(ctx, rules, request, via != nil)
	}
	if !judged || request.Verdict.Decision == policy.Deny {
		err = cmp.Or(p.judge(ctx, request), err)
	}
	return route{target: to, addresses: request.Addresses, decision: request.Verdict.Decision, via: via}, err
}

// withdrawn reports whether the policy has become stricter about a route since it was admitted.
func (p *Proxy) withdrawn(ctx context.Context, way route) bool {
	rules, err := p.options.Policy(ctx)
	if err != nil || way.inside != nil {
		return false
	}
	verdict := rules.Host(way.host, way.port)
	if len(way.addresses) > 0 {
		_, verdict = p.choose(ctx, rules, Request{Host: way.host, Port: way.port, Addresses: way.addresses}, way.via != nil)
	}
	return policy.Stricter(verdict.Decision, way.decision) != way.decision
}

// whileAllowed returns a context that ends soon after the policy withdraws a route.
func (p *Proxy) whileAllowed(ctx context.Context, way route) (_ context.Context, stop func()) {
	return poll.While(ctx, recheckInterval, func(ctx context.Context) error {
		if p.withdrawn(ctx, way) {
			return context.Canceled
		}
		return nil
	})
}

func (p *Proxy) judge(ctx context.Context, request Request) error {
	err := p.options.Judge(ctx, request)
	if err == nil && request.Verdict.Decision == policy.Deny {
		return errs.Denied.Errorf("the policy denies it")
	}
	return err
}

// resolve looks a name up. If an upstream proxy will do so too, a name that is unknown here is no error.
func (p *Proxy) resolve(ctx context.Context, host string, hasUpstream bool) ([]netip.Addr, error) {
	timeout := resolveTimeout
	if hasUpstream {
		timeout = resolveTimeoutWithUpstream
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	addresses, err := p.options.Resolver.LookupNetIP(ctx, "ip", host)
	if len(addresses) == 0 && !hasUpstream {
		return nil, errs.Unavailable.Errorf("the name has no address (%v); check its spelling, and the host's network", err)
	}
	return addresses, nil
}

// choose returns the addresses that have the loosest verdict, and that verdict. So a rule for
// 127.0.0.1 is enough for localhost, although that also means ::1. An upstream proxy may dial any of
// them, so with one the strictest verdict counts.
func (p *Proxy) choose(ctx context.Context, rules *policy.Policy, r Request, hasUpstream bool) (chosen []netip.Addr, best policy.Verdict) {
	for _, addr := range r.Addresses {
		addr = addr.Unmap()
		verdict := rules.Address(r.Host, r.Port, addr)
		if verdict.Decision == policy.Deny && p.options.IsRegistry != nil {
			// Finding the registries can be slow, so it comes last.
			if milder := rules.Registry(r.Host, r.Port, addr); milder.Decision != policy.Deny && p.options.IsRegistry(ctx, r.Host, r.Port) {
				verdict = milder
			}
		}
		if why := ownListener(p.options.StateDir, addr, r.Port); why != "" {
			part := policy.Part{Kind: policy.KindNetwork, Text: r.Subject(), Decision: policy.Deny, Rule: "built-in", Reason: why}
			verdict = policy.Verdict{Decision: policy.Deny, Parts: []policy.Part{part}}
		}
		stricter := policy.Stricter(verdict.Decision, best.Decision) != best.Decision
		switch {
		case verdict.Decision == best.Decision:
			chosen = append(chosen, addr)
		case chosen == nil || stricter == hasUpstream:
			chosen, best = []netip.Addr{addr}, verdict
		}
	}
	return chosen, best
}

// Env returns the variables that send a sandbox's programs to the proxy on a port of its own loopback.
// Lay them over the configured ones: they extend a configured NO_PROXY and JAVA_TOOL_OPTIONS.
func Env(port int, configured map[string]string) map[string]string {
	env := map[string]string{}
	for _, name := range []string{"http_proxy", "https_proxy", "all_proxy"} {
		env[name] = fmt.Sprintf("http://127.0.0.1:%d", port)
		env[strings.ToUpper(name)] = env[name]
	}
	direct := "localhost,.localhost,127.0.0.1,::1,0.0.0.0,127.0.0.0/8"
	if more := cmp.Or(configured["NO_PROXY"], configured["no_proxy"]); more != "" {
		direct += "," + more
	}
	env["no_proxy"], env["NO_PROXY"] = direct, direct

	// Java reads properties instead of variables, and Maven heeds even those only when told to.
	env["JAVA_TOOL_OPTIONS"] = strings.TrimSpace(fmt.Sprintf(
		"-Dhttp.proxyHost=127.0.0.1 -Dhttp.proxyPort=%d -Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort=%[1]d "+
			"-Daether.connector.http.useSystemProperties=true %s", port, configured["JAVA_TOOL_OPTIONS"]))
	return env
}
