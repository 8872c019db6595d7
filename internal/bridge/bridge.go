// Package bridge lets an agent in a sandbox call chosen tools and services of the host, without ever
// holding the user's credentials.
//
// An endpoint serves one sandbox, on that sandbox's own loopback or to one that runs elsewhere. Each request
// needs a live token of that endpoint. Each call reads the configuration afresh, takes the service's one
// path through the gate ([service.Perform]), and is bounded in time and output. The host's secrets are
// masked in all that goes back. A sandbox never answers for a person, so it cannot approve its own call.
//
// A sandbox that does not use the bridge pays for one listener and one write that is not synced.
package bridge

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/store/record"
)

// The variables that lead a sandbox's commands to the bridge. See also [RouteVariable].
const (
	URLVariable     = "SANDBOX_MCP_BRIDGE_URL"
	TokenVariable   = "SANDBOX_MCP_BRIDGE_TOKEN"
	RefreshVariable = "SANDBOX_MCP_BRIDGE_REFRESH_TOKEN"
)

const (
	serviceName = "bridge"
	// reissueAfter leaves every new command a token with a day to live.
	reissueAfter = auth.GrantLifetime - 24*time.Hour
	// sweepOdds is how many grants are issued, on average, for each sweep of the expired ones.
	sweepOdds = 64
)

// RouteVariable returns the name of the variable that holds a route's URL.
func RouteVariable(route string) string {
	return "SANDBOX_MCP_ROUTE_" + strings.ToUpper(strings.NewReplacer("-", "_", ".", "_").Replace(route))
}

// Install returns options with which a service serves the bridge in each sandbox that it connects to,
// and revokes the tokens of each that it removes. A Removed hook that they had still runs.
func Install(options service.Options, version string) service.Options {
	log := cmp.Or(options.Log, slog.New(slog.DiscardHandler))
	options.OpenEndpoint = func(ctx context.Context, link *service.Link) (service.Endpoint, error) {
		return openInside(ctx, link, version, log)
	}
	removed := options.Removed
	options.Removed = func(ctx context.Context, info sandbox.Info, records record.Store) {
		// Not relaxed: a revocation must survive a power cut.
		if err := auth.NewBridgeTokens(records, auth.Scope{Tenant: info.Tenant, Sandbox: info.History}).RevokeAll(ctx); err != nil {
			log.Warn("the bridge's tokens for a removed sandbox were not deleted", "sandbox", info.Name, "error", err)
		}
		if removed != nil {
			removed(ctx, info, records)
		}
	}
	return options
}

// An insideEndpoint is the endpoint on a sandbox's own loopback, as one connection to the sandbox knows it.
type insideEndpoint struct {
	*endpoint

	mu        sync.Mutex
	grant     auth.Grant
	issuedAt  time.Time
	hasScript bool // the shell's client has been put in the sandbox
}

func openInside(ctx context.Context, link *service.Link, version string, log *slog.Logger) (service.Endpoint, error) {
	conn := link.Conn
	// A new sandbox may have the key of one that was removed.
	scope := auth.Scope{Tenant: conn.Tenant, Sandbox: conn.History, Endpoint: conn.Key + "@" + strconv.FormatInt(conn.CreatedAt.UnixMicro(), 10)}
	listener, err := link.Listen(ctx, serviceName)
	if err != nil {
		return nil, err
	}
	e := &endpoint{
		link: link, tokens: auth.NewBridgeTokens(link.Store.RelaxedRecords(), scope),
		base: "http://" + listener.Addr().String(), version: version, log: log,
	}
	link.Go(func() { _ = e.serve(listener) }) // it fails only when the session ends, which each call reports
	return &insideEndpoint{endpoint: e}, nil
}

// Variables implements [service.Endpoint].
func (in *insideEndpoint) Variables(ctx context.Context) ([]string, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	// The wall clock, since the other stands still while a laptop sleeps.
	if now := time.Now().Round(0); now.Sub(in.issuedAt) > reissueAfter {
		grant, err := in.issue(ctx)
		if err != nil {
			return nil, err
		}
		in.grant, in.issuedAt = grant, now
	}
	c := &in.link.Conn.Config().Config
	variables := []string{URLVariable + "=" + in.base + mcpPath, TokenVariable + "=" + in.grant.Access, RefreshVariable + "=" + in.grant.Refresh}
	for _, name := range slices.Sorted(maps.Keys(c.Bridge.Routes)) {
		variables = append(variables, RouteVariable(name)+"="+in.routeURL(in.grant, name))
	}
	if len(c.Bridge.Tools)+len(c.Bridge.Servers) > 0 {
		variables = append(variables, in.offerScript(ctx)...)
	}
	return variables, nil
}

// OpenRoute implements [service.Endpoint]. The route has a port of its own, since the endpoint's connections go to
// the oldest process that uses the sandbox.
func (in *insideEndpoint) OpenRoute(ctx context.Context, name string, route config.Route) (string, error) {
	grant, err := in.issue(ctx)
	if err != nil {
		return "", err
	}
	listener, err := in.link.Listen(ctx, fmt.Sprintf("route-%x", rand.Uint64()))
	if err != nil {
		return "", err
	}
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	e := &endpoint{
		link: in.link, tokens: in.tokens, base: "http://" + listener.Addr().String(), version: in.version, log: in.log,
		ownRoutes: map[string]config.Route{name: route},
	}
	in.link.Go(func() { _ = e.serve(listener) }) // it fails only when it is closed, or the session ends
	return e.routeURL(grant, name), nil
}

// offerScript puts the shell's client on the PATH. MCP works without it, so a failure is only logged.
func (in *insideEndpoint) offerScript(ctx context.Context) []string {
	conn := in.link.Conn
	folder := cmp.Or(conn.Guest.Home, "/tmp") + "/.sandbox-mcp/bin"
	if conn.Unisolated { // its home is the user's own
		folder = conn.Config().Places.StateDir + "/bin"
	}
	if !in.hasScript {
		if err := installScript(ctx, conn.Session, folder); err != nil {
			in.log.Warn("the command "+scriptName+" could not be put in the sandbox", "sandbox", conn.Name, "error", err)
			return nil
		}
		in.hasScript = true
	}
	return []string{"PATH=" + cmp.Or(conn.Path(), "/usr/local/bin:/usr/bin:/bin") + ":" + folder}
}

func (e *endpoint) issue(ctx context.Context) (auth.Grant, error) {
	if rand.N(sweepOdds) == 0 {
		if err := e.tokens.Sweep(ctx); err != nil {
			e.log.Warn("the bridge's expired tokens were not deleted", "error", err)
		}
	}
	grant, err := e.tokens.Issue(ctx)
	if err != nil {
		return grant, fmt.Errorf("issue the bridge's token: %w", err)
	}
	return grant, nil
}
