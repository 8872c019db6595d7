package egress

import (
	"cmp"
	"context"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/mirrors"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/auth"
)

// findTimeout leaves room for a JVM to start on a busy machine.
const findTimeout = 30 * time.Second

// Registries are those that the user's own package managers report. They are asked only if the preset of that
// name is on or a connection needs approval, and the answer is kept in the state folder. Use one for a
// process. The zero value is ready, and safe for parallel use.
type Registries struct {
	// Resolver finds the mirrors that have private addresses. The default is the system's.
	Resolver Resolver

	mu      sync.Mutex
	loaded  *config.Loaded // what the fields below were made for
	expires time.Time
	policy  *policy.Policy
	env     map[string]string

	found map[config.Places]mirrors.Registries // for [Registries.Group]
}

// Group returns all the registries, as host:port, if a host is one of them. It leaves out those that the policy denies.
func (r *Registries) Group(ctx context.Context, loaded *config.Loaded, host string, port int) []string {
	subject, hosts := policy.HostPort(host, port), []string{}
	for _, local := range LoopbackRegistries(loaded) {
		hosts = append(hosts, local.String(), policy.HostPort("localhost", int(local.Port())))
	}
	// Most ports of the loopback are other things, and not worth starting the package managers for.
	if auth.IsLoopback(host) && !slices.Contains(hosts, subject) {
		return nil
	}
	hosts = append(hosts, r.find(ctx, loaded.Places).Hosts...)
	if !slices.Contains(hosts, subject) {
		return nil
	}
	slices.Sort(hosts)
	return slices.DeleteFunc(slices.Compact(hosts), func(registry string) bool {
		to, err := targetOf(&url.URL{Host: registry})
		var addr netip.Addr
		if fixed := to.fixedAddresses(); len(fixed) > 0 {
			addr = fixed[0]
		}
		return err != nil || (registry != subject && loaded.Policy.Registry(to.host, to.port, addr).Decision == policy.Deny)
	})
}

func (r *Registries) find(ctx context.Context, places config.Places) mirrors.Registries {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.found[places].Time) >= mirrors.MaxAge {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), findTimeout)
		defer cancel()
		if r.found == nil {
			r.found = map[config.Places]mirrors.Registries{}
		}
		r.found[places] = reportedRegistries(ctx, places)
	}
	return r.found[places]
}

// LoopbackRegistries returns the registries on this machine that the user's settings name and the policy does not deny.
// Programs bypass the proxy for the loopback, so these need forwarding. It starts no program.
func LoopbackRegistries(loaded *config.Loaded) (found []netip.AddrPort) {
	settings := mirrors.Settings{}
	for _, variable := range os.Environ() {
		name, value, _ := strings.Cut(variable, "=")
		settings[name] = value
	}
	settings["HOME"] = loaded.Places.Home
	for _, file := range settings.Files(loaded.Places.Home) {
		for _, address := range strings.Split(file.Content, "://")[1:] {
			end := strings.IndexAny(address, "/\"'<,| \n")
			to, err := netip.ParseAddrPort(strings.Replace(address[:max(end, 0)], "localhost:", "127.0.0.1:", 1))
			if err == nil && to.Addr().IsLoopback() && loaded.Policy.Registry(to.Addr().String(), int(to.Port()), to.Addr()).Decision != policy.Deny {
				found = append(found, to)
			}
		}
	}
	return found
}

// Policy returns the policy to judge connections by: the loaded one, with the preset's hosts if it is on.
func (r *Registries) Policy(ctx context.Context, loaded *config.Loaded) (*policy.Policy, error) {
	if !loaded.UsesRegistries() {
		return loaded.Policy, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.refresh(ctx, loaded)
	return r.policy, err
}

// Env returns the variables that point a sandbox's npm, pip and go at the user's registries, without
// credentials, or none if the preset is off. Lay the configured variables over them.
func (r *Registries) Env(ctx context.Context, loaded *config.Loaded) (map[string]string, error) {
	if !loaded.UsesRegistries() {
		return nil, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.refresh(ctx, loaded)
	return maps.Clone(r.env), err
}

func (r *Registries) refresh(ctx context.Context, loaded *config.Loaded) error {
	if r.loaded == loaded && time.Now().Before(r.expires) {
		return nil
	}
	// The answer outlives the request that needed it first, so that request must not cut it short.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), findTimeout)
	defer cancel()
	found := reportedRegistries(ctx, loaded.Places)
	compiled, err := loaded.PolicyWithRegistries(r.withAddresses(ctx, found.Hosts))
	if err != nil {
		return err
	}
	r.loaded, r.expires, r.policy, r.env = loaded, found.Time.Add(mirrors.MaxAge), compiled, found.Env
	return nil
}

// withAddresses adds the addresses of mirrors on a private network, which only a rule for the address
// opens. A link-local one is never a registry, and may be a cloud's metadata service.
func (r *Registries) withAddresses(ctx context.Context, hosts []string) []string {
	ctx, cancel := context.WithTimeout(ctx, resolveTimeoutWithUpstream)
	defer cancel()
	resolver := cmp.Or[Resolver](r.Resolver, net.DefaultResolver)
	more := make([][]string, len(hosts))
	var lookups sync.WaitGroup
	for i, host := range hosts {
		to, err := targetOf(&url.URL{Host: host})
		if err != nil || to.fixedAddresses() != nil {
			continue
		}
		lookups.Go(func() {
			addresses, _ := resolver.LookupNetIP(ctx, "ip", to.host) // a name that does not resolve needs no address rule
			for _, addr := range addresses {
				addr = addr.Unmap()
				if policy.Private(addr) && (addr.IsGlobalUnicast() || addr.IsLoopback()) {
					more[i] = append(more[i], policy.HostPort(addr.String(), to.port))
				}
			}
		})
	}
	lookups.Wait()
	return slices.Concat(append(more, hosts)...)
}

func reportedRegistries(ctx context.Context, places config.Places) mirrors.Registries {
	hostPort := func(u *url.URL) (string, error) {
		to, err := targetOf(u)
		return to.String(), err
	}
	return mirrors.Finder{Home: places.Home, Project: places.Project, StateDir: places.StateDir, HostPort: hostPort}.Find(ctx)
}
